//! `einsmith doctor`.

use std::io::Write;

use anyhow::Result;
use einsmith::{Device, DeviceStatus};
use einsmith_core::backend::{LibraryInfo, LibraryStatus};
use serde_json::{Value, json};

#[derive(clap::Args)]
pub struct Options {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// Reports everything, then fails if `selected`, the device that other commands would use, does.
pub fn execute(
    selected: einsmith::Result<Device>,
    options: Options,
    out: &mut dyn Write,
) -> Result<()> {
    let (devices, libraries) = (einsmith::devices(), einsmith::internal::libraries());
    let version = env!("CARGO_PKG_VERSION");
    let selected_name = selected.as_ref().ok().map(Device::name);
    if options.json {
        let report = json!({
            "version": version,
            "selected": selected_name,
            "devices": devices.map(convert_device_to_json).collect::<Value>(),
            "libraries": libraries.into_iter().map(convert_library_to_json).collect::<Value>(),
        });
        writeln!(out, "{report}")?;
    } else {
        writeln!(out, "einsmith {version}\n\ndevices")?;
        for DeviceStatus { name, outcome } in devices {
            let text =
                outcome.map_or_else(|error| error.to_string(), |d| d.description().to_owned());
            writeln!(out, "  {:<12} {text}", name.to_string())?;
        }
        if !libraries.is_empty() {
            writeln!(out, "\nlibraries")?;
        }
        for LibraryStatus { name, outcome } in libraries {
            let format_library =
                |LibraryInfo { path, version }| format!("{version}, {}", path.display());
            writeln!(out, "  {name:<12} {}", outcome.map_or_else(|error| error, format_library))?;
        }
        writeln!(out, "\nselected: {}", selected_name.unwrap_or("none"))?;
    }
    Ok(selected.map(drop)?)
}

fn convert_device_to_json(DeviceStatus { name, outcome }: DeviceStatus) -> Value {
    let name = name.to_string();
    match outcome {
        Ok(device) => json!({ "name": name, "usable": true, "description": device.description() }),
        Err(error) => json!({ "name": name, "usable": false, "reason": error.to_string() }),
    }
}

fn convert_library_to_json(LibraryStatus { name, outcome }: LibraryStatus) -> Value {
    match outcome {
        Ok(LibraryInfo { path, version }) => {
            json!({ "name": name, "usable": true, "path": path.to_string_lossy(), "version": version })
        }
        Err(error) => json!({ "name": name, "usable": false, "reason": error }),
    }
}
