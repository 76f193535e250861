//! Saving, loading and printing.

use std::fs;
use std::path::{Path, PathBuf};

use einsmith::files::{Archive, load_npy, save_npy, save_npz, save_safetensors};
use einsmith::{C64, Result, bf16, f16, s};
use serde_json::json;

use crate::{assert_rejected, create_iota_tensor, create_ones_tensor, on_each_device};

#[test]
fn tensors_round_trip_through_files() {
    on_each_device(|device| {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("file");
        let (a, b) = (
            create_iota_tensor::<bf16>(device, &[2, 3])?.permute([1, 0])?,
            create_ones_tensor(device, &[])?,
        );
        save_npy(&path, &a)?;
        assert_eq!(load_npy::<i32>(&path, device)?.to_vec()?, [0, 3, 1, 4, 2, 5]);
        assert_rejected(Archive::open(&path).map(drop), "one unnamed tensor");
        for is_npz in [true, false] {
            let tensors = [("z/a", &a), ("b", &b), ("none", &a.slice(s![..0, ..])?)];
            if is_npz {
                save_npz(&path, tensors)?
            } else {
                save_safetensors(&path, tensors)?
            }
            let mut archive = Archive::open(&path)?;
            assert_eq!(archive.names(), ["b", "none", "z/a"]);
            assert_eq!(archive.tensor::<bf16>("z/a", device)?.to_ndarray()?, a.to_ndarray()?);
            assert_eq!(archive.tensor::<f64>("b", device)?.item()?, 1.0);
            assert_eq!(archive.tensor::<f32>("none", device)?.shape(), [0, 2]);
            assert_rejected(archive.tensor::<f32>("c", device), "no tensor is called \"c\"");
        }
        assert_rejected(save_npz(&path, [("a", &a), ("a", &b)]), "two tensors are called \"a\"");
        assert_rejected(
            save_safetensors(&path, [("z", &create_ones_tensor::<C64>(device, &[1])?)]),
            "no c128",
        );
        assert_eq!(Archive::open(&path)?.names().len(), 3, "a failed save keeps the old file");
        Ok(())
    });
}

fn get_data_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/files").join(name)
}

#[test]
fn every_8_bit_float_converts_as_in_ml_dtypes() {
    on_each_device(|device| {
        let mut archive = Archive::open(get_data_path("float8.safetensors"))?;
        let mut load = |name: &str| archive.tensor::<f32>(name, device)?.to_vec();
        for format in ["F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "F8_E8M0"] {
            // The text distinguishes the zeros, and equates the NaNs.
            let (actual, expected) = (load(format)?, load(&format!("{format}.f32"))?);
            assert_eq!(format!("{actual:?}"), format!("{expected:?}"), "{format}");
        }
        let (e4m3, e8m0) = (load("F8_E4M3")?, load("F8_E8M0")?);
        assert_eq!(
            [0x38, 0xc4, 0x7e, 0x01].map(|byte| e4m3[byte]),
            [1.0, -3.0, 448.0, 1.0 / 512.0]
        );
        assert_eq!([e8m0[0x7d], e8m0[0x82]], [0.25, 8.0]);
        Ok(())
    });
}

#[test]
fn bf16_from_ml_dtypes_is_loaded() -> Result<()> {
    let device = einsmith::cpu();
    let from_npy = load_npy::<bf16>(get_data_path("bf16_as_void.npy"), &device)?.to_vec()?;
    let from_npz = Archive::open(get_data_path("savez_bf16.npz"))?.tensor::<bf16>("m", &device)?;
    assert_eq!(from_npy[..3], [1.0, -2.0, 3.0].map(bf16::from_f32));
    assert_eq!(from_npz.to_vec()?, from_npy);
    Ok(())
}

/// The files are arranged as in Hugging Face's cache.
#[cfg(unix)]
#[test]
fn a_sharded_checkpoint_is_read_through_symbolic_links() -> anyhow::Result<()> {
    let (device, cache) = (einsmith::cpu(), tempfile::tempdir()?);
    let [blobs, snapshot] = ["blobs", "snapshot"].map(|name| cache.path().join(name));
    [&blobs, &snapshot].into_iter().try_for_each(fs::create_dir)?;
    let index_name = "model.safetensors.index.json";
    for (blob, name) in [("0", index_name), ("1", "1.safetensors"), ("2", "2.safetensors")] {
        std::os::unix::fs::symlink(format!("../blobs/{blob}"), snapshot.join(name))?;
    }
    let [a, b, c] = [1.0f32, 2.0, 3.0].map(|value| device.full([], value).unwrap());
    save_safetensors(blobs.join("1"), [("a", &a), ("c", &c)])?;
    save_safetensors(blobs.join("2"), [("b", &b)])?;
    let open_with_shard = |shard: &str| {
        let weight_map = json!({ "a": "1.safetensors", "b": shard, "c": "./1.safetensors" });
        let index = json!({ "metadata": { "total_size": 12 }, "weight_map": weight_map });
        fs::write(blobs.join("0"), format!("{index:#}")).unwrap();
        Archive::open(snapshot.join(index_name))
    };

    let mut archive = open_with_shard("2.safetensors")?;
    assert_eq!(archive.names(), ["a", "b", "c"]);
    for (name, expected) in [("c", 3.0), ("b", 2.0), ("a", 1.0)] {
        assert_eq!(archive.tensor::<f32>(name, &device)?.item()?, expected);
    }
    for shard in ["../blobs/2", "x/../../blobs/2", blobs.join("2").to_str().unwrap()] {
        assert_rejected(open_with_shard(shard).map(drop), "is outside the directory");
    }
    for (shard, message) in [
        ("absent.safetensors", "shard \"absent.safetensors\": "),
        ("1.safetensors", "shard \"1.safetensors\": no tensor is called \"b\""),
        (index_name, "a shard cannot be another index"),
    ] {
        assert_rejected(open_with_shard(shard)?.tensor::<f32>("b", &device), message);
    }
    fs::write(blobs.join("0"), r#"{"n_layer": 2}"#)?;
    assert_rejected(Archive::open(blobs.join("0")).map(drop), "missing field `weight_map`");
    Ok(())
}

#[test]
fn every_member_of_a_large_archive_is_read() -> anyhow::Result<()> {
    let (device, directory) = (einsmith::cpu(), tempfile::tempdir()?);
    let [npz, safetensors] = ["a.npz", "a.safetensors"].map(|name| directory.path().join(name));
    let digits = device.arange::<i32>(10)?;
    let digits = (0..10).map(|digit| digits.slice(s![digit])).collect::<Result<Vec<_>>>()?;
    let members = (0..100_000).map(|index| (index.to_string(), &digits[index % 10]));
    save_npz(&npz, members.clone())?;
    save_safetensors(&safetensors, members)?;
    for path in [npz, safetensors] {
        let mut archive = Archive::open(path)?;
        for index in 0..100_000 {
            assert_eq!(archive.tensor::<i32>(&index.to_string(), &device)?.item()?, index % 10);
        }
    }
    Ok(())
}

/// The texts are NumPy's.
#[test]
fn tensors_print_as_numpy_prints_them() {
    on_each_device(|device| {
        let mixed = device.tensor_from_slice([2, 2], &[1.0, 2.5, -30.0, f64::NAN])?;
        assert_eq!(mixed.to_string(), "[[  1.    2.5]\n [-30.    nan]]");
        let wide = device.tensor_from_slice([2], &[1e-5f32, 123.25])?;
        assert_eq!(wide.to_string(), "[1.0000e-05 1.2325e+02]");
        let complex =
            device.tensor_from_slice([2], &[C64::new(1.0, 2.0), C64::new(-0.5, -10.25)])?;
        assert_eq!(complex.to_string(), "[ 1.  +2.j   -0.5-10.25j]");
        assert_eq!(
            create_iota_tensor::<i32>(device, &[2, 1, 1000])?.to_string(),
            "[[[   0    1    2 ...  997  998  999]]\n\n [[1000 1001 1002 ... 1997 1998 1999]]]"
        );
        assert_eq!(
            (&device.arange::<f64>(15)? / 8).eval()?.to_string(),
            "[0.    0.125 0.25  0.375 0.5   0.625 0.75  0.875 1.    1.125 1.25  1.375\n 1.5   1.625 1.75 ]"
        );
        let f16_values = device.tensor_from_slice([2], &[0.1, 1.0 / 3.0].map(f16::from_f32))?;
        assert_eq!(format!("{f16_values} {f16_values:.2}"), "[0.1    0.3333] [0.1  0.33]");
        assert_eq!(
            format!(
                "{} {}",
                create_ones_tensor::<i64>(device, &[])?,
                create_ones_tensor::<f32>(device, &[0, 2])?
            ),
            "1 []"
        );
        let many = create_ones_tensor::<f32>(device, &[])?.broadcast([2; 40])?;
        assert_eq!(many.to_string(), format!("{many:?}"));
        Ok(())
    });
}
