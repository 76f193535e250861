//! `plan`, `doctor`, `selftest`, and what all subcommands share.

use serde_json::json;

use crate::{TestDirectory, parse_json_lines, run_einsmith};

#[test]
fn usage_errors_exit_with_2() {
    run_einsmith(&["run", "ij"]).assert_failure(2, "FILE[:NAME]");
    run_einsmith(&["plan", "ij", "3by4"]).assert_failure(2, "such as 64x32");
    run_einsmith(&["plan", "i", "3", "--dtype", "f8"]).assert_failure(2, "unknown element type");
    run_einsmith(&["doctor", "--device", "tpu"])
        .assert_failure(2, "expected cpu, cuda[:N] or rocm[:N]");
}

#[test]
fn a_named_device_never_falls_back() {
    for command in [&["run", "ij", "i32.npy"][..], &["plan", "i", "3"], &["bench"], &["selftest"]] {
        let output = run_einsmith(&[command, &["--device", "cuda:99"]].concat());
        assert_eq!(output.assert_failure(1, "cuda:99 is not usable"), "");
    }
}

#[test]
fn plan_finds_the_cheap_order() {
    let arguments = ["plan", "ij,jk,k,->i", "64x32", "32x16", "16", "scalar", "--dtype", "f64"];
    let line =
        &parse_json_lines(&run_einsmith(&[&arguments[..], &["--json"]].concat()).assert_success())
            [0];
    assert_eq!(line["path"], json!([[2, 3], [1, 2], [0, 1]]));
    assert_eq!(line["multiply_adds"], 16 + 32 * 16 + 64 * 32);
    assert!(line["peak_bytes"].as_u64().unwrap() >= (64 + 32) * 8 && line["seconds"].is_number());

    let text = run_einsmith(&arguments).assert_success();
    assert!(text.contains("f64 [64] on cpu") && text.contains("multiply-adds  2576"), "{text}");
    run_einsmith(&["plan", "ij,jk", "2x3", "4x5"]).assert_failure(1, "label j is 3");
}

#[test]
fn plan_follows_a_given_path_and_continues_after_a_failure() {
    let cases = json!([
        { "name": "bad", "dtype": "f32", "expr": "ij", "shapes": [[2]] },
        { "name": "given", "dtype": "f32", "inputs": [[0, 1], [1, 2], [2]], "output": [0],
            "sizes": [10, 10, 10], "path": [[0, 1], [0, 1]] },
    ]);
    let directory = TestDirectory::new();
    let list = directory.write("cases.json", cases.to_string());
    let lines = parse_json_lines(
        &run_einsmith(&["plan", "--cases", &list, "--json"]).assert_failure(1, "bad: operand 0"),
    );
    assert_eq!((&lines[0]["name"], &lines[0]["multiply_adds"]), (&json!("given"), &json!(1100)));
}

#[test]
fn case_lists_accept_numpy_paths_and_non_ascii_labels() {
    let create_case = |path| {
        json!({ "name": "chain", "dtype": "f32", "expr": "ÀÁ,ÁÂ,Â->À",
            "shapes": [[10, 10], [10, 10], [10]], "path": path })
    };
    let paths = [json!(["einsum_path", [0, 1, 2]]), json!([[0], [0, 2], [0, 1]])];
    let directory = TestDirectory::new();
    let list = directory.write("cases.json", json!(paths.map(create_case)).to_string());
    let lines =
        parse_json_lines(&run_einsmith(&["plan", "--cases", &list, "--json"]).assert_success());
    assert_eq!([&lines[0]["multiply_adds"], &lines[1]["multiply_adds"]], [200, 1100]);
    run_einsmith(&["bench", "--cases", &list, "--milliseconds", "1"]).assert_success();

    let list = directory.write("invalid.json", json!([create_case(json!(["greedy"]))]).to_string());
    run_einsmith(&["plan", "--cases", &list]).assert_failure(1, "field `path`: invalid type");
}

#[test]
fn doctor_says_what_is_usable_and_why_not() {
    let report = &parse_json_lines(&run_einsmith(&["doctor", "--json"]).assert_success())[0];
    let [devices, libraries] = ["devices", "libraries"].map(|key| report[key].as_array().unwrap());
    assert_eq!(report["selected"], "cpu");
    for name in ["cuda:0", "rocm:0", "cpu"] {
        assert!(devices.iter().any(|device| device["name"] == name), "{report}");
    }
    for entry in devices.iter().chain(libraries) {
        assert_eq!(entry["usable"] == false, entry["reason"].is_string(), "{entry}");
    }
    let text =
        run_einsmith(&["doctor", "--device", "rocm:99"]).assert_failure(1, "rocm:99 is not usable");
    assert!(text.ends_with("selected: none\n"), "{text}");
}

#[test]
fn selftest_counts_passes_and_failures() {
    let dot = |id: &str, expected: i32| {
        json!({ "id": id, "expr": "i,i", "shapes": [[2], [2]], "dtype": "f32",
            "operands": [[1, 2], [3, 4]], "shape": [], "expected": [expected] })
    };
    let directory = TestDirectory::new();
    let cases =
        directory.write("cases.jsonl", format!("{}\n{}\n", dot("right", 11), dot("wrong", 12)));
    let output = run_einsmith(&["selftest", "--cases", &cases, "--only", "conformance"])
        .assert_failure(1, "failed");
    assert!(output.contains("FAILED wrong/f32") && output.contains("is 11, not 12"), "{output}");
    assert!(output.ends_with("\n1 passed, 1 failed\n"), "{output}");

    let output = run_einsmith(&["selftest", "--filter", "outer"]).assert_success();
    assert!(output.ends_with(" passed, 0 failed\n"), "{output}");
    run_einsmith(&["selftest", "--filter", "absent"]).assert_failure(1, "no case was selected");
}

#[test]
fn a_profile_compares_each_step_with_its_floor() {
    let arguments = ["plan", "ij,jk,k->i", "64x32", "32x16", "16", "--profile", "--json"];
    let profile = &parse_json_lines(&run_einsmith(&arguments).assert_success())[0]["profile"];
    let [_, last] = &profile["steps"].as_array().unwrap()[..] else { panic!("{profile}") };
    let number = |value: &serde_json::Value| value.as_f64().unwrap();
    let moving = 4.0 * (64.0 * 32.0 + 32.0 + 64.0) / number(&profile["bytes_per_second"]);
    let floor = f64::max(moving, 64.0 * 32.0 / number(&profile["multiply_adds_per_second"]));
    assert!((number(&last["floor_us"]) / (floor * 1e6) - 1.0).abs() < 1e-9, "{profile}");
    assert!(number(&last["measured_us"]) > 0.0 && number(&last["modelled_us"]) > 0.0, "{profile}");
}
