//! Opening the mock GPUs, of which the first is integrated and the other two are discrete.

use crate::device;

#[test]
#[ignore = "needs the mock libraries"]
fn integrated_gpu_is_used_only_by_name() {
    assert_eq!(einsmith::detect().unwrap().name(), "rocm:1");
    assert_eq!(format!("{:?}", einsmith::detect_all().unwrap()), "[rocm:1, rocm:2]");
    assert_eq!(device("gfx90c").unwrap().name(), "rocm:0");
}

#[test]
#[ignore = "needs the mock libraries"]
fn forked_child_cannot_open_or_use_a_cached_device() {
    let gpu = device("gfx90a").unwrap();
    let tensor = gpu.tensor_from_slice([1], &[1f32]).unwrap();
    // SAFETY: the child uses only this thread's values, and exits without running handlers.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let errors =
            [einsmith::device(gpu.name()).err(), tensor.to_vec().err(), gpu.synchronize().err()];
        let has_passed = errors.iter().all(|error| format!("{error:?}").contains("was forked"));
        // SAFETY: `_exit` has no preconditions.
        unsafe { libc::_exit((!has_passed).into()) };
    }
    let mut status = -1;
    // SAFETY: the call writes one integer.
    unsafe { libc::waitpid(child, &mut status, 0) };
    assert_eq!((status, tensor.to_vec().unwrap()), (0, vec![1.0]));
}
