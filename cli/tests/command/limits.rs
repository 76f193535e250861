//! `--search-seconds` and `--memory-limit`.

use serde_json::{Value, json};

use crate::{TestDirectory, parse_json_lines, run_einsmith};

fn run_plan(case: &Value, options: &[&str]) -> Value {
    let directory = TestDirectory::new();
    let list = directory.write("cases.json", json!([case]).to_string());
    let arguments = [&["plan", "--cases", &list, "--json"], options].concat();
    parse_json_lines(&run_einsmith(&arguments).assert_success()).remove(0)
}

#[test]
fn a_search_replaces_the_path_of_a_case() {
    let case = json!({ "name": "chain", "dtype": "f32", "inputs": [[0, 1], [1, 2], [2]],
        "output": [0], "sizes": [10, 10, 10], "path": [[0, 1], [0, 1]] });
    assert_eq!(run_plan(&case, &["--search-seconds", "5"])["multiply_adds"], 200);
}

#[test]
fn a_path_is_reported_even_if_it_exceeds_the_memory() {
    // Each of 14 tensors shares a label with each other one.
    let bond = |i: usize, j: usize| 14 * i.min(j) + i.max(j);
    let labels = |i| (0..14).filter(|&j| j != i).map(|j| bond(i, j)).collect::<Vec<_>>();
    let case = json!({ "name": "complete", "dtype": "c64", "output": [], "sizes": vec![4; 196],
        "inputs": (0..14).map(labels).collect::<Vec<_>>() });
    let line = run_plan(&case, &["--memory-limit", "none", "--search-seconds", "0.05"]);
    assert_eq!((line["path"].as_array().unwrap().len(), &line["slice_count"]), (13, &json!(1)));
    assert!(line["peak_bytes"].as_f64().unwrap() > 1e24 && line["modelled_us"].is_null(), "{line}");
}

#[test]
fn a_limit_slices_or_says_what_is_needed() {
    let ring = ["plan", "ab,bc,cd,da->", "300x300", "300x300", "300x300", "300x300"];
    let limited = |limit| run_einsmith(&[&ring[..], &["--json", "--memory-limit", limit]].concat());
    let line = &parse_json_lines(&limited("100KiB").assert_success())[0];
    assert!(line["peak_bytes"].as_u64().unwrap() <= 100 << 10, "{line}");
    assert!(line["slice_count"].as_u64().unwrap() > 1 && line["slices"][0].is_array(), "{line}");
    limited("3").assert_failure(1, "needs 4 bytes (4 for its result), but the memory limit is 3");
    limited("lots").assert_failure(2, "such as 1000000 or 8GiB");
    run_einsmith(&["plan", "i", "3", "--search-seconds=-1"])
        .assert_failure(2, "a number of seconds");
}

#[test]
fn run_respects_a_memory_limit() {
    let run = [
        "run",
        "ab,cd,ef,ad,cf,eb->",
        "i32.npy",
        "i32.npy",
        "i32.npy",
        "i32.npy",
        "i32.npy",
        "i32.npy",
    ];
    let unsliced = run_einsmith(&run).assert_success();
    assert_eq!(
        run_einsmith(&[&run[..], &["--memory-limit", "1MB"]].concat()).assert_success(),
        unsliced
    );
    run_einsmith(&[&run[..], &["--memory-limit", "100"]].concat())
        .assert_failure(1, "the memory limit is 100");
}
