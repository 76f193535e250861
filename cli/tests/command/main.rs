//! Tests of the real binary.

mod bench;
#[cfg(all(target_os = "linux", feature = "default"))]
mod installations;
mod limits;
mod others;
mod run;
#[cfg(target_os = "linux")]
mod sizes;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

const BINARY: &str = env!("CARGO_BIN_EXE_einsmith");

/// The files that `tests/data/gen_files.py` wrote. Commands run in this directory.
fn get_data_directory() -> PathBuf {
    let committed = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/data/files");
    std::env::var_os("EINSMITH_TEST_FILES").map_or_else(committed, PathBuf::from)
}

#[derive(Debug)]
struct CommandOutput {
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

fn run_einsmith(arguments: &[&str]) -> CommandOutput {
    run_command(
        Command::new(BINARY)
            .args(arguments)
            .current_dir(get_data_directory())
            .env("EINSMITH_DEVICE", "cpu"),
    )
}

fn run_command(command: &mut Command) -> CommandOutput {
    let output = command.output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|b| String::from_utf8_lossy(&b).into());
    CommandOutput { status: output.status.code(), stdout, stderr }
}

impl CommandOutput {
    /// The output of a command that must have succeeded.
    #[track_caller]
    fn assert_success(self) -> String {
        assert_eq!(self.status, Some(0), "{self:#?}");
        self.stdout
    }

    /// The output of a command that must have failed with this status and message.
    #[track_caller]
    fn assert_failure(self, status: i32, message: &str) -> String {
        assert!(self.status == Some(status) && self.stderr.contains(message), "{self:#?}");
        self.stdout
    }
}

fn parse_json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// A directory for one test's files.
struct TestDirectory(TempDir);

impl TestDirectory {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self, name: &str) -> String {
        self.0.path().join(name).to_str().unwrap().into()
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        fs::write(self.path(name), contents).unwrap();
        self.path(name)
    }
}
