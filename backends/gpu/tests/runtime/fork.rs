//! A process that forks after it has opened a GPU.

use std::sync::mpsc;

use einsmith_core::einsum;
use einsmith_emulator::MockDriver;
use parking_lot::Mutex;

use crate::{create_zero_tensor, device};

#[test]
fn forked_child_gets_errors_and_does_not_wait_for_the_compiler() {
    let (start_sender, start_receiver) = mpsc::channel();
    let (resume_sender, resume_receiver) = mpsc::channel::<()>();
    let resume_receiver = Mutex::new(resume_receiver);
    let driver = MockDriver::new(1 << 30).with_compiler(move |_| {
        if std::thread::current().name() == Some("einsmith-compiler") {
            start_sender.send(()).ok();
            resume_receiver.lock().recv().ok();
        }
        Ok(Vec::new())
    });
    let device = create_device(driver.clone(), None);
    let matrix = create_zero_tensor(&device, &[20, 20]);
    let multiply = || einsum("ij,ij->ij", [&matrix, &matrix]).eval();
    (0..3).for_each(|_| drop(multiply().unwrap()));
    start_receiver.recv().unwrap();

    // SAFETY: the child uses only this thread's values, and exits without running handlers.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let counts = driver.counts();
        let errors = [multiply().err(), device.zeros::<f32>([4]).err()];
        device.finish_compiling();
        drop((matrix, device));
        let is_reported = |error: Option<_>| format!("{error:?}").contains("was forked");
        let has_passed = errors.into_iter().all(is_reported) && driver.counts() == counts;
        // SAFETY: `_exit` has no preconditions.
        unsafe { libc::_exit((!has_passed).into()) };
    }
    let mut status = -1;
    // SAFETY: the call writes one integer.
    unsafe { libc::waitpid(child, &mut status, 0) };
    drop(resume_sender);
    assert_eq!(status, 0);
    multiply().unwrap();
}
