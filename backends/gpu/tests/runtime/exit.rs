//! Ending the process while kernels are compiled in the background.

use std::process::Command;
use std::sync::mpsc;
use std::time::Duration;

use einsmith_core::{Error, einsum};
use einsmith_emulator::MockDriver;

use crate::{create_zero_tensor, device};

/// Makes many shapes hot, on a background compiler that never finishes unless it is cancelled.
fn exit_with_a_full_queue() -> ! {
    let (started, start) = mpsc::channel();
    let driver = MockDriver::new(1 << 30).with_compiler(move |_| {
        if std::thread::current().name() != Some("einsmith-compiler") {
            return Ok(Vec::new());
        }
        eprint!("<");
        started.send(()).ok();
        while !einsmith_gpu::is_exiting() {
            std::thread::sleep(Duration::from_millis(1));
        }
        // An exit that did not wait would cut this short.
        std::thread::sleep(Duration::from_millis(50));
        eprint!(">");
        Err(Error::Device("cancelled".into()))
    });
    let device = create_device(driver, None);
    for extent in 20..60 {
        let matrix = create_zero_tensor(&device, &[extent, extent]);
        (0..3).for_each(|_| drop(einsum("ij,ij->ij", [&matrix, &matrix]).eval().unwrap()));
    }
    start.recv().unwrap();
    // Dropping the device must not wait for the compiler either.
    drop(device);
    std::process::exit(42)
}

#[test]
fn the_exit_cancels_running_compilations_and_starts_no_queued_one() {
    const IS_CHILD: &str = "IS_CHILD_OF_EXIT_TEST";
    if std::env::var_os(IS_CHILD).is_some() {
        exit_with_a_full_queue();
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    let output =
        child.args(["--nocapture", "the_exit_cancels"]).env(IS_CHILD, "1").output().unwrap();
    let [started, ended] = b"<>".map(|mark| output.stderr.iter().filter(|&&b| b == mark).count());
    assert_eq!(output.status.code(), Some(42), "{output:?}");
    // There are at most four compiling threads.
    assert!((1..=4).contains(&started) && started == ended, "{output:?}");
    assert_eq!(output.stderr.len(), 2 * started, "{output:?}");
}
