//! Finding and opening devices.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fmt;
use std::str::FromStr;
use std::sync::LazyLock;

use einsmith_core::Vendor;
use einsmith_core::backend::LibraryStatus;
use einsmith_core::internal::DeviceInternals;
use einsmith_core::{Device, Error, Result};
use parking_lot::Mutex;

/// The environment variable that makes [`detect`] take one device.
const DEVICE_VARIABLE: &str = "EINSMITH_DEVICE";

/// The name of a device: `cpu`, `cuda[:N]` or `rocm[:N]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum DeviceName {
    /// The host.
    Cpu,
    /// The NVIDIA GPU with this index.
    Cuda(usize),
    /// The AMD GPU with this index.
    Rocm(usize),
}

/// The GPU vendors, in order of preference.
const GPU_KINDS: [fn(usize) -> DeviceName; 2] = [DeviceName::Cuda, DeviceName::Rocm];

impl DeviceName {
    /// Opens the device. It never falls back to another, and opening it twice gives the same one.
    pub fn open(self) -> Result<Device> {
        static OPENED: Mutex<BTreeMap<DeviceName, Device>> = Mutex::new(BTreeMap::new());
        let (Self::Cuda(index) | Self::Rocm(index)) = self else { return Ok(cpu()) };
        let device = self.vendor().and_then(|vendor| {
            // This fails in a forked child, which must not take the lock or use a cached device.
            let device_count = (vendor.count)()?;
            if index >= device_count {
                return Err(Error::Device(format!("the driver reports {device_count} devices")));
            }
            Ok(match OPENED.lock().entry(self) {
                Entry::Occupied(entry) => entry.get().clone(),
                Entry::Vacant(entry) => entry.insert((vendor.open)(index)?).clone(),
            })
        });
        device.map_err(|error| Error::Device(format!("{self} is not usable: {error}")))
    }

    /// Whether a driver reports this device, even if it cannot be opened.
    pub fn is_present(self) -> bool {
        let (Self::Cuda(index) | Self::Rocm(index)) = self else { return true };
        self.vendor().and_then(|vendor| (vendor.count)()).is_ok_and(|count| index < count)
    }

    fn vendor(self) -> Result<Vendor> {
        match self {
            #[cfg(feature = "cuda-any-bindings")]
            Self::Cuda(_) => Ok(einsmith_cuda::VENDOR),
            #[cfg(feature = "rocm")]
            Self::Rocm(_) => Ok(einsmith_rocm::VENDOR),
            _ => Err(Error::Device("its Cargo feature is not enabled".into())),
        }
    }
}

impl FromStr for DeviceName {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let (kind, index) = name.split_once(':').unwrap_or((name, "0"));
        match (kind, index.parse()) {
            _ if name == "cpu" => Ok(Self::Cpu),
            ("cuda", Ok(index)) => Ok(Self::Cuda(index)),
            ("rocm", Ok(index)) => Ok(Self::Rocm(index)),
            _ => Err(Error::Device(format!(
                "unknown device {name:?}: expected cpu, cuda[:N] or rocm[:N]"
            ))),
        }
    }
}

impl fmt::Display for DeviceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => write!(f, "cpu"),
            Self::Cuda(index) => write!(f, "cuda:{index}"),
            Self::Rocm(index) => write!(f, "rocm:{index}"),
        }
    }
}

/// The result of probing one device.
#[derive(Clone, Debug)]
pub struct DeviceStatus {
    /// Its name.
    pub name: DeviceName,
    /// The device, or the error that makes it unusable.
    pub outcome: Result<Device>,
}

/// The CPU, which is always there.
pub fn cpu() -> Device {
    static CPU: LazyLock<Device> = LazyLock::new(|| Device::new(einsmith_cpu::Cpu::default()));
    CPU.clone()
}

/// Opens the device called `cpu`, `cuda[:N]` or `rocm[:N]`. It never falls back to another.
pub fn device(name: &str) -> Result<Device> {
    name.parse::<DeviceName>()?.open()
}

/// The first usable CUDA GPU, else the first usable ROCm GPU, else the CPU.
///
/// A discrete GPU precedes an integrated one. [`devices`] says why one was skipped.
/// If `EINSMITH_DEVICE` names a device, that one is taken;
/// the only error is that it cannot be.
pub fn detect() -> Result<Device> {
    if let Some(device) = open_from_environment() {
        return device;
    }
    let usable = devices().find_map(|status| {
        status.outcome.inspect_err(|error| tracing::info!(%error, "skipping a device")).ok()
    });
    Ok(usable.unwrap_or_else(cpu))
}

fn open_from_environment() -> Option<Result<Device>> {
    let name = std::env::var_os(DEVICE_VARIABLE).filter(|name| !name.is_empty())?;
    let named = device(&name.to_string_lossy());
    Some(named.map_err(|error| Error::Device(format!("{DEVICE_VARIABLE}: {error}"))))
}

/// Every usable CUDA GPU, else every usable ROCm GPU, else the CPU: the devices for a [`Group`].
///
/// Integrated GPUs are skipped if the vendor has a usable discrete one. If `EINSMITH_DEVICE` names
/// a device, that one is taken alone.
///
/// [`Group`]: crate::Group
pub fn detect_all() -> Result<Vec<Device>> {
    if let Some(device) = open_from_environment() {
        return Ok(vec![device?]);
    }
    let classes = GPU_KINDS.into_iter().flat_map(classify_gpus);
    let mut usable =
        classes.map(|names| Vec::from_iter(names.into_iter().flat_map(DeviceName::open)));
    Ok(usable.find(|devices| !devices.is_empty()).unwrap_or_else(|| vec![cpu()]))
}

/// As [`detect`], but the processes of one machine take its GPUs round-robin, and open no other.
#[cfg(feature = "mpi")]
pub(crate) fn detect_for_process(local_rank: usize) -> Result<Device> {
    let open = |names: Vec<DeviceName>| Some(names[local_rank.checked_rem(names.len())?].open());
    open_from_environment()
        .or_else(|| GPU_KINDS.into_iter().flat_map(classify_gpus).find_map(open))
        .unwrap_or_else(|| Ok(cpu()))
}

/// The discrete GPUs of one vendor, and then its integrated ones, which are usually much slower.
fn classify_gpus(kind: fn(usize) -> DeviceName) -> [Vec<DeviceName>; 2] {
    let mut classes = [Vec::new(), Vec::new()];
    if let Ok(vendor) = kind(0).vendor() {
        for index in 0..(vendor.count)().unwrap_or(0) {
            classes[usize::from((vendor.is_integrated)(index) == Ok(true))].push(kind(index));
        }
    }
    classes
}

/// Opens each device sequentially, in the order that [`detect`] prefers them.
///
/// A vendor with no usable driver is listed once, with the reason.
pub fn devices() -> impl Iterator<Item = DeviceStatus> {
    let gpus = GPU_KINDS.into_iter().flat_map(|kind| match classify_gpus(kind).concat() {
        names if names.is_empty() => vec![kind(0)],
        names => names,
    });
    gpus.chain([DeviceName::Cpu]).map(|name| DeviceStatus { name, outcome: name.open() })
}

/// Probes each vendor library that this build can use.
pub fn libraries() -> Vec<LibraryStatus> {
    let vendors = GPU_KINDS.into_iter().filter_map(|kind| kind(0).vendor().ok());
    vendors.flat_map(|vendor| (vendor.libraries)()).collect()
}
