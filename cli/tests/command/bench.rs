//! `einsmith bench`. These tests look at what it reports, never at how fast anything was.

use serde_json::{Value, json};

use crate::{CommandOutput, TestDirectory, parse_json_lines, run_einsmith};

fn create_case(name: &str, dtype: &str, expr: &str, shapes: Value) -> Value {
    json!({ "name": name, "dtype": dtype, "expr": expr, "shapes": shapes })
}

fn run_bench(cases: &[Value], arguments: &[&str]) -> CommandOutput {
    let directory = TestDirectory::new();
    let list = directory.write("mine.json", json!(cases).to_string());
    run_einsmith(&[&["bench", "--milliseconds", "1", "--cases", &list], arguments].concat())
}

fn create_two_cases() -> [Value; 2] {
    ["f32", "c128"]
        .map(|dtype| create_case(&format!("in_{dtype}"), dtype, "ij,jk", json!([[9, 8], [8, 7]])))
}

#[test]
fn each_kind_of_case_is_timed_and_checked() {
    let dtypes = ["f16", "bf16", "f32", "f64", "c64", "c128", "i32", "i64"];
    let mut cases = dtypes
        .map(|t| create_case(t, t, "bij,bkj->kbi", json!([[2, 19, 33], [2, 17, 33]])))
        .to_vec();
    let links: Vec<_> = (0..60).map(|i| [i, i + 1]).collect();
    cases.extend([
        create_case("sampled", "f32", "abc,dc->dba", json!([[300, 301, 3], [2, 3]])),
        create_case("permutation", "bf16", "abc->cab", json!([[70, 71, 72]])),
        create_case("diagonal", "f64", "iij,...j->...i", json!([[5, 5, 4], [3, 1]])),
        create_case("empty_sum", "f32", "ij,jk", json!([[3, 0], [0, 2]])),
        json!({ "name": "long_chain", "dtype": "f32", "inputs": links, "output": [0, 60],
            "sizes": vec![24; 61] }),
        json!({ "name": "given_path", "dtype": "c64", "inputs": [[0, 1], [1, 2], [2, 0]],
            "output": [], "sizes": [9, 10, 11], "path": [[2, 0], [0, 1]] }),
    ]);
    let lines = parse_json_lines(&run_bench(&cases, &["--json", "--precompile"]).assert_success());
    assert_eq!(lines.len(), cases.len());
    for (line, case) in lines.iter().zip(&cases) {
        assert_eq!((&line["name"], &line["device"]), (&case["name"], &json!("cpu")));
        let [us, first, error, bound] =
            ["us", "first_call_ms", "error", "bound"].map(|key| line[key].as_f64().unwrap());
        assert!(us > 0.0 && first > 0.0 && error <= bound && bound < 0.01, "{line}");
        assert!(line["kernels"][0]["family"].is_string(), "{line}");
    }
    // Rounding shows, so the reference is not the device's own result.
    assert!(lines[2]["error"].as_f64().unwrap() > 1e-9);
}

#[test]
fn a_failing_case_does_not_stop_the_rest() {
    let cases = [
        create_case("mismatch", "f32", "ij,jk", json!([[2, 3], [4, 5]])),
        create_case("unknown_type", "f8", "i", json!([[2]])),
        create_case("huge", "f64", "ij->ji", json!([[1u64 << 28, 1u64 << 28]])),
        json!({ "name": "bad_path", "dtype": "f32", "inputs": [[0], [0]], "output": [],
            "sizes": [2], "path": [[0, 5]] }),
        create_case("good", "f32", "i->", json!([[5]])),
    ];
    let lines =
        parse_json_lines(&run_bench(&cases, &["--json"]).assert_failure(1, "4 of 5 failed"));
    for (line, cause) in lines.iter().zip(["label j", "\"f8\"", "out of memory", "pair 0"]) {
        assert!(
            line["failure"].as_str().unwrap().contains(cause) && line["us"].is_null(),
            "{line}"
        );
    }
    assert!(lines[4]["us"].is_number() && lines[4]["failure"].is_null());
}

#[test]
fn ratios_divide_the_baseline_time_by_the_measured_time() {
    let directory = TestDirectory::new();
    let slow =
        directory.write("slow.json", r#"[{"name": "in_f32", "best_us": 9e6, "torch_us": 9e6}]"#);
    let fast = directory.write("fast.json", r#"[{"name": "in_f32", "best_us": 3e6}]"#);
    let table =
        run_bench(&create_two_cases(), &["--against", &slow, "--against", &fast]).assert_success();
    let cells = |start: &str, dtype: &str| {
        let rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        rows.rev().find(|row| row.starts_with(&[start, dtype])).unwrap()[2..5].to_vec()
    };
    let row = cells("in_f32", "f32");
    let [us, best, torch] = [0, 1, 2].map(|column| row[column].parse::<f64>().unwrap());
    assert!((us * best / 3e6 - 1.0).abs() < 0.1 && (torch / best - 3.0).abs() < 0.1, "{table}");
    assert_eq!(cells("in_c128", "c128")[1..], ["-", "-"]);
    assert_eq!(cells("mine", "all")[1..], row[1..], "one ratio is its own geometric mean");
    assert!(table.contains("worst cases"));
}

#[test]
fn filters_select_by_list_name_and_type() {
    let count = |arguments: &[&str]| {
        run_bench(&create_two_cases(), arguments).assert_success().lines().count()
    };
    assert_eq!(count(&["--json", "--filter", "/c128"]), 1);
    assert_eq!(count(&["--json", "--filter", "mine/in_f", "--filter", "in_c"]), 2);
    run_bench(&create_two_cases(), &["--filter", "absent"])
        .assert_failure(1, "no case was selected");
}

#[test]
fn every_schedule_gets_a_line() {
    let lines = parse_json_lines(
        &run_bench(&create_two_cases()[..1], &["--json", "--schedules"]).assert_success(),
    );
    assert!(lines.len() > 1 && lines[0]["schedule"].is_null());
    for (schedule, line) in lines[1..].iter().enumerate() {
        assert_eq!(line["schedule"], schedule);
    }
}

#[test]
fn the_built_in_lists_can_be_printed_and_read_back() {
    let cases: Vec<Value> = serde_json::from_str(
        &run_einsmith(&["bench", "--list", "--filter", "small/"]).assert_success(),
    )
    .unwrap();
    assert_eq!(parse_json_lines(&run_bench(&cases, &["--json"]).assert_success()).len(), 12);
}

#[test]
fn an_unknown_or_malformed_field_is_named() {
    let einsum = create_two_cases()[0].clone();
    let convolution = json!({ "name": "c", "op": "conv1d", "shapes": [[1, 2, 5], [2, 2, 3]],
        "pad": [0], "stride": [1] });
    for (case, field, value, message) in [
        (&einsum, "ofset", json!(1), r#"mine.json: case "in_f32": unknown field `ofset`"#),
        (&einsum, "groups", json!(2), "unknown field `groups`"),
        (&einsum, "offset", json!(-1), "field `offset`: invalid value"),
        (&einsum, "shapes", json!([9, 8]), "field `shapes`: invalid type"),
        (&einsum, "dtype", json!(null), "missing field `dtype`"),
        (&einsum, "name", json!(3), "field `name`: invalid type"),
        (&convolution, "dilations", json!([2]), "unknown field `dilations`"),
        (&convolution, "dilation", json!("2"), "field `dilation`: invalid type"),
        (&convolution, "op", json!("conv2d"), "the `op` conv2d needs 4 axes"),
        (&convolution, "op", json!("pool"), "field `op`: unknown variant `pool`"),
        (&convolution, "groups", json!(3), "cannot form 3 groups"),
        (&json!({ "name": "a" }), "exp", json!("i"), "there is only `name`, `exp`"),
    ] {
        let mut case = case.clone();
        case[field] = value;
        run_bench(&[case], &[]).assert_failure(1, message);
    }
    let directory = TestDirectory::new();
    let list = directory.write("list.json", r#"[{"name": "a", "name": "b"}]"#);
    run_einsmith(&["plan", "--cases", &list]).assert_failure(1, "duplicate field `name`");
}

#[test]
fn a_convolution_has_its_dilation_and_groups() {
    let first = json!({ "name": "first", "op": "conv2d", "shapes": [[2, 6, 9, 8], [4, 3, 3, 2]],
        "pad": [1, 0], "stride": [1], "dilation": [2, 3], "groups": 2, "dtype": "f64" });
    let last = json!({ "name": "last", "op": "conv1d", "shapes": [[2, 9, 6], [6, 2, 2]],
        "pad": [0], "stride": [1], "dilation": [4], "groups": 3, "channels_last": true, "dtype": "f32" });
    let listed = run_bench(&[first, last], &["--list"]).assert_success();
    let directory = TestDirectory::new();
    let list = directory.write("list.json", listed);
    let plans =
        parse_json_lines(&run_einsmith(&["plan", "--cases", &list, "--json"]).assert_success());
    assert_eq!(plans[0]["multiply_adds"], (2 * 4 * 7 * 5) * (3 * 3 * 2));
    assert_eq!(plans[1]["multiply_adds"], (2 * 5 * 6) * (2 * 2));
    run_einsmith(&["bench", "--milliseconds", "1", "--cases", &list]).assert_success();
}

#[test]
fn first_calls_are_timed_cold_and_warm_and_a_failure_is_named() {
    let cases = [
        create_case("mismatch", "f32", "ij,jk", json!([[2, 3], [4, 5]])),
        create_two_cases()[0].clone(),
    ];
    let lines = parse_json_lines(
        &run_bench(&cases, &["--first-calls", "--json"]).assert_failure(1, "label j is 3"),
    );
    let [line] = &lines[..] else { panic!("{lines:?}") };
    assert!(["cold_ms", "warm_ms"].iter().all(|key| line[key].as_f64().unwrap() > 0.0), "{line}");
    run_bench(&cases, &["--first-calls", "--tune"]).assert_failure(2, "cannot be used with");
}

#[test]
fn varied_cases_have_distinct_extents_and_are_checked() {
    let cases = [create_case("tiny", "f32", "i", json!([[4]])), create_two_cases()[0].clone()];
    let listed = run_bench(&cases, &["--vary", "50", "--list"]);
    assert!(listed.stderr.contains("skipping tiny: its extents give only 2"), "{listed:?}");
    let mut varied: Vec<Value> = serde_json::from_str(&listed.assert_success()).unwrap();
    let variants = varied[0]["variants"].as_array().unwrap().iter().map(Value::to_string);
    assert_eq!(variants.collect::<std::collections::HashSet<_>>().len(), 50);

    let line = &parse_json_lines(&run_bench(&varied, &["--json"]).assert_success())[0];
    assert!(line["name"] == "in_f32_varied_50" && line["error"].as_f64().unwrap() > 1e-9, "{line}");
    varied[0]["variants"][7] = json!([[90, 8], [8, 7]]);
    run_bench(&varied, &[]).assert_failure(1, "[90, 8] is larger than the case's [9, 8]");
}

#[test]
fn tuning_skips_an_invalid_case_and_measurement_reports_it() {
    let cases = [
        create_case("mismatch", "f32", "ij,jk", json!([[2, 3], [4, 5]])),
        create_two_cases()[0].clone(),
    ];
    assert_eq!(
        parse_json_lines(
            &run_bench(&cases, &["--tune", "--json"]).assert_failure(1, "1 of 2 failed")
        )
        .len(),
        2
    );
}

#[test]
fn a_convolution_is_checked_in_f32_and_bf16() {
    let first = json!({ "name": "first", "op": "conv2d", "shapes": [[2, 3, 9, 8], [4, 3, 3, 2]],
        "pad": [1, 0], "stride": [2, 1] });
    let last = json!({ "name": "last", "op": "conv1d", "shapes": [[2, 9, 3], [4, 2, 3]],
        "pad": [2], "stride": [3], "channels_last": true, "dtype": "c64" });
    let rows = parse_json_lines(&run_bench(&[first, last], &["--json"]).assert_success());
    assert_eq!(rows.iter().map(|row| &row["dtype"]).collect::<Vec<_>>(), ["f32", "bf16", "c64"]);
    assert!(rows.iter().all(|row| row["error"].as_f64().unwrap() > 0.0), "{rows:?}");
}
