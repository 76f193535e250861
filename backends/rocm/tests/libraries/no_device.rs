//! The real HIP runtime, on a machine with no AMD GPU.

#[test]
#[ignore = "needs the real HIP runtime, and no GPU"]
fn the_cpu_is_taken_and_the_reason_given() {
    let libraries = einsmith::internal::libraries();
    let hip = libraries.iter().find(|library| library.name == "HIP").unwrap();
    assert!(hip.outcome.is_ok(), "{hip:?}");

    assert_eq!(
        einsmith::device("rocm").unwrap_err().to_string(),
        "rocm:0 is not usable: hipInit failed: no ROCm-capable device is detected"
    );
    let device = einsmith::detect().unwrap();
    assert_eq!(device.name(), "cpu");
    crate::check_product(&device).unwrap();
}
