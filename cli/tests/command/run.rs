//! `einsmith run`.

use std::fs;

use serde_json::Value;

use crate::{TestDirectory, get_data_directory, run_einsmith};

fn read_data_file(name: &str) -> Vec<u8> {
    fs::read(get_data_directory().join(name)).unwrap()
}

/// Each number in a printed result, a complex one as its two components.
fn parse_printed_numbers(text: &str) -> Vec<f64> {
    let text = text.replace('-', " -");
    let words = text.split(|c: char| "[],+j".contains(c) || c.is_whitespace());
    words.filter(|word| !word.is_empty()).map(|word| word.parse().unwrap()).collect()
}

fn flatten_numbers(value: &Value) -> Vec<f64> {
    match value {
        Value::Array(items) => items.iter().flat_map(flatten_numbers).collect(),
        Value::Bool(truth) => vec![f64::from(*truth)],
        number => vec![number.as_f64().unwrap()],
    }
}

/// The header of the `.npy` file that a command writes.
fn get_written_header(arguments: &[&str]) -> String {
    let directory = TestDirectory::new();
    let output = directory.path("out.npy");
    run_einsmith(&[arguments, &["-o", &output]].concat()).assert_success();
    String::from_utf8_lossy(&fs::read(output).unwrap()).lines().next().unwrap().into()
}

fn check_operand(file: &str, operand: &str, expected: &Value) {
    let output = run_einsmith(&["run", "...", operand]);
    if expected.get("error").is_some() {
        return assert_eq!(output.assert_failure(1, &format!("error: {file}: ")), "");
    }
    let numbers = parse_printed_numbers(&output.assert_success());
    assert_eq!(numbers, flatten_numbers(&expected["values"]), "{operand}");

    let descr = match expected["dtype"].as_str().unwrap() {
        "f16" => "<f2",
        "bf16" | "f32" => "<f4",
        "f64" => "<f8",
        "c64" => "<c8",
        "c128" => "<c16",
        "bool" | "u8" | "i32" => "<i4",
        "i64" => "<i8",
        other => panic!("{operand} has type {other}"),
    };
    let shape = expected["shape"].to_string().replace('[', "(").replace(']', ")");
    let header = get_written_header(&["run", "...", operand]).replace(' ', "").replace(",)", ")");
    let expected_header = format!("'descr':'{descr}','fortran_order':False,'shape':{shape}");
    assert!(header.contains(&expected_header), "{operand}: {header}");
}

#[test]
fn each_file_is_read_or_rejected_as_expected() {
    let expected: Value = serde_json::from_slice(&read_data_file("expected.json")).unwrap();
    let files = expected.as_object().unwrap();
    assert!(files.len() >= 45);
    for (file, expected) in files {
        match expected["tensors"].as_object() {
            Some(tensors) => (tensors.iter())
                .for_each(|(name, tensor)| check_operand(file, &format!("{file}:{name}"), tensor)),
            None => check_operand(file, file, expected),
        }
    }
}

#[test]
fn a_rejection_names_its_cause() {
    for (operand, message) in [
        ("truncated_data.npy", "the data ends after 42 of 48 bytes"),
        ("truncated_header.npy", "the header ends after"),
        ("truncated_data.safetensors:m", "the data ends after 42 of 48 bytes"),
        ("truncated.npz:m", "truncated or corrupt"),
        ("zero_bytes.npy", "empty"),
        ("tofile.npy", "no such header"),
        ("object_pickle.npy", "pickled"),
        ("structured.npy", "records"),
        ("strings.npy", "text"),
        ("lfs_pointer.safetensors:m", "git lfs pull"),
        ("savez_unnamed.npz", r#"FILE:NAME; the file holds "arr_0", "arr_1""#),
        ("f32.safetensors:w", r#"no tensor is called "w"; the file holds "m""#),
        ("i32.npy:m", "one unnamed tensor"),
        ("absent.npy", "absent.npy: "),
    ] {
        run_einsmith(&["run", "...", operand]).assert_failure(1, message);
    }
}

#[test]
fn a_flipped_bit_in_an_archive_is_detected() {
    let mut archive = read_data_file("savez.npz");
    let eleven = archive.windows(4).position(|bytes| bytes == 11f32.to_le_bytes()).unwrap();
    archive[eleven] ^= 1;
    let directory = TestDirectory::new();
    run_einsmith(&["run", "...", &directory.write("damaged.npz", archive)])
        .assert_failure(1, "checksum");
}

#[test]
fn the_result_is_printed() {
    let product =
        run_einsmith(&["run", "ij,kj->ik", "fortran_f32.npy", "savez.npz"]).assert_success();
    assert_eq!(
        product,
        "[[14.0, -28.0, 42.0],\n [-28.0, 174.0, -128.0],\n [42.0, -128.0, 346.0]]\n"
    );
    assert_eq!(run_einsmith(&["run", "ij,ij", "i32.npy", "u8.npy"]).assert_success(), "140\n");
    assert_eq!(run_einsmith(&["run", "ij->", "c64.npy"]).assert_success(), "22.0+44.0j\n");
}

#[test]
fn written_files_equal_numpys_byte_for_byte() {
    let directory = TestDirectory::new();
    let output = directory.path("out.npy");
    let copies = ["f16", "i32", "i64", "c64", "c128", "zero_d", "one_d", "empty"].map(|f| [f, f]);
    for [input, expected] in copies.into_iter().chain([["big_endian_fortran_f64", "c_order_f64"]]) {
        run_einsmith(&["run", "...", &format!("{input}.npy"), "-o", &output]).assert_success();
        assert_eq!(
            fs::read(&output).unwrap(),
            read_data_file(&format!("{expected}.npy")),
            "{input}"
        );
    }
}

#[test]
fn mixed_types_promote_as_in_numpy() {
    for (left, right, descr) in [
        ("f16.npy", "u8.npy", "<f2"),
        ("f16.npy", "c_order_f32.npy", "<f4"),
        ("i32.npy", "c_order_f32.npy", "<f8"),
        ("bool.npy", "i64.npy", "<i8"),
        ("c64.npy", "c_order_f64.npy", "<c16"),
    ] {
        let header = get_written_header(&["run", "ij,ij->", left, right]);
        assert!(header.contains(descr), "{left} with {right}: {header}");
    }
    let mixed = run_einsmith(&["run", "ij,ij->", "c64.npy", "bf16.safetensors"]).assert_success();
    assert_eq!(mixed, "534.0+1068.0j\n");
}

#[test]
fn a_failure_leaves_the_output_untouched() {
    let directory = TestDirectory::new();
    let output = directory.write("out.npy", "original");
    let mismatch = "label j is 4 in operand 0 [3, 4] but 3 in operand 1 [3, 4]";
    run_einsmith(&["run", "ij,jk", "i32.npy", "i32.npy", "-o", &output])
        .assert_failure(1, mismatch);
    run_einsmith(&["run", "ij", "truncated_data.npy", "-o", &output])
        .assert_failure(1, "ends after");
    run_einsmith(&["run", "ij", "i32.npy", "-o", &directory.path("out.npz")])
        .assert_failure(1, "as .npy");
    run_einsmith(&["run", "ij", "i32.npy", "-o", &directory.path("no/out.npy")])
        .assert_failure(1, "no/out.npy");
    assert_eq!(fs::read(output).unwrap(), b"original");
    assert_eq!(fs::read_dir(directory.0.path()).unwrap().count(), 1);
}

#[test]
fn an_input_may_be_the_output() {
    let directory = TestDirectory::new();
    let file = directory.write("m.npy", read_data_file("i32.npy"));
    run_einsmith(&["run", "ij->j", &file, "-o", &file]).assert_success();
    assert_eq!(run_einsmith(&["run", "j", &file]).assert_success(), "[15, 4, 7, -4]\n");
}

#[cfg(unix)]
#[test]
fn an_output_keeps_its_link_and_its_permissions() {
    use std::os::unix::fs::{PermissionsExt, symlink};

    let directory = TestDirectory::new();
    let (real, link) = (directory.write("real.npy", "old"), directory.path("link.npy"));
    fs::set_permissions(&real, PermissionsExt::from_mode(0o640)).unwrap();
    symlink(&real, &link).unwrap();
    run_einsmith(&["run", "ij", "i32.npy", "-o", &link]).assert_success();
    assert_eq!(fs::read(&real).unwrap(), read_data_file("i32.npy"));
    assert_eq!(fs::metadata(&real).unwrap().permissions().mode() & 0o777, 0o640);
}

#[cfg(unix)]
#[test]
fn paths_and_names_may_contain_colons() {
    let header = br#"{"w:0":{"dtype":"I8","shape":[2],"data_offsets":[0,2]}}"#;
    let file = [&(header.len() as u64).to_le_bytes()[..], header, &[255, 3]].concat();
    let directory = TestDirectory::new();
    let path = directory.write("12:30 run.safetensors", file);
    assert_eq!(
        run_einsmith(&["run", "i,i->i", &format!("{path}:w:0"), &path]).assert_success(),
        "[1, 9]\n"
    );
}

#[cfg(unix)]
#[test]
fn each_format_is_read_from_a_pipe() {
    // The first byte is written separately, so that it may arrive in a read of its own.
    let script = r#"(head -c 1 "$1"; tail -c +2 "$1") | "$0" run $2"#;
    for (file, arguments, expected) in [
        ("i32.npy", "ij-> /dev/stdin", "22\n"),
        ("savez_compressed.npz", "ij-> /dev/stdin", "22.0\n"),
        ("savez_unnamed.npz", "ij,ij /dev/stdin:arr_0 /dev/stdin:arr_1", "534.0\n"),
        ("several.safetensors", "ij,ij /dev/stdin:half /dev/stdin:double", "534.0\n"),
    ] {
        let mut shell = std::process::Command::new("sh");
        shell.args(["-c", script, crate::BINARY, file, arguments]);
        shell.current_dir(get_data_directory()).env("EINSMITH_DEVICE", "cpu");
        assert_eq!(crate::run_command(&mut shell).assert_success(), expected, "{file}");
    }
}

#[test]
fn operands_are_read_through_a_shard_index() {
    let directory = TestDirectory::new();
    directory.write("1.safetensors", read_data_file("f32.safetensors"));
    directory.write("2.safetensors", read_data_file("several.safetensors"));
    let text = r#"{"weight_map": {"m": "1.safetensors", "half": "2.safetensors"}}"#;
    let index = directory.write("model.safetensors.index.json", text);
    let arguments = ["run", "ij,ij", &format!("{index}:m"), &format!("{index}:half")];
    assert_eq!(run_einsmith(&arguments).assert_success(), "534.0\n");
}
