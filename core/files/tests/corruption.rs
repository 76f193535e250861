//! Corrupt files give an error or a tensor, never a panic.

use std::fs;
use std::io::Write;
use std::path::Path;

#[test]
fn truncated_and_corrupt_files_never_panic() {
    let data = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data/files");
    let load = |bytes: &[u8]| {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(bytes).unwrap();
        einsmith_files::load(file.path(), None)
    };
    let mut rng = fastrand::Rng::with_seed(1);
    for name in ["version_2.npy", "savez.npz", "savez_compressed.npz", "f32.safetensors"] {
        let original = fs::read(data.join(name)).unwrap();
        assert_eq!(load(&original).unwrap().shape(), [3, 4]);
        for len in 0..original.len() {
            assert!(load(&original[..len]).is_err(), "{name} truncated to {len} bytes");
        }
        let rejected = (0..500).filter(|_| {
            let mut bytes = original.clone();
            bytes[rng.usize(..original.len())] = rng.u8(..);
            load(&bytes).is_err()
        });
        assert!(rejected.count() > 100, "{name}");
    }
}
