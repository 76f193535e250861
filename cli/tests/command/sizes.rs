//! Inputs at and past the stated limits, in a process whose memory is capped.

use std::process::Command;

use serde_json::json;

use crate::{BINARY, CommandOutput, TestDirectory, parse_json_lines, run_command};

/// Runs the command on two threads, in 1 GB of address space.
fn run_with_memory_limit(arguments: &[&str]) -> CommandOutput {
    let mut shell = Command::new("sh");
    shell.args(["-c", r#"ulimit -v 1000000 && exec "$0" "$@""#, BINARY]).args(arguments);
    let variables =
        [("EINSMITH_DEVICE", "cpu"), ("RAYON_NUM_THREADS", "2"), ("MALLOC_ARENA_MAX", "1")];
    run_command(shell.envs(variables))
}

fn run_plan(inputs: Vec<Vec<usize>>) -> CommandOutput {
    let labels = inputs.iter().flatten().max().unwrap() + 1;
    let case = json!({ "name": "large", "dtype": "f32", "inputs": inputs, "output": [],
        "sizes": vec![2; labels] });
    let directory = TestDirectory::new();
    run_with_memory_limit(&[
        "plan",
        "--json",
        "--cases",
        &directory.write("cases.json", json!([case]).to_string()),
    ])
}

#[test]
fn max_operands_are_planned_and_one_more_is_rejected() {
    let chain = |len: usize| run_plan((0..len).map(|link| vec![link, link + 1]).collect());
    assert_eq!(
        parse_json_lines(&chain(100_000).assert_success())[0]["path"].as_array().unwrap().len(),
        99_999
    );
    chain(100_001).assert_failure(1, "at most 100000 operands");
}

#[test]
fn an_intractable_network_is_rejected_before_its_path_fills_the_memory() {
    // Each tensor shares a label with three others, all over the network.
    const LEN: usize = 30_011;
    let labels = |tensor: usize| vec![tensor, (tensor + 1) % LEN, tensor * 7919 % LEN];
    run_plan((0..LEN).map(labels).collect())
        .assert_failure(1, "an intermediate of more than 2^256 elements");
}

#[test]
fn long_notations_and_high_ranks_are_rejected() {
    run_with_memory_limit(&["plan", &"a".repeat(100_000), "2"])
        .assert_failure(1, "more than 64 labels");
    run_with_memory_limit(&["plan", &",".repeat(100_000), "2"]).assert_failure(1, "100001 terms");
    run_with_memory_limit(&["plan", "...", &["1"; 10_000].join("x")])
        .assert_failure(1, "may have 64 axes, not 10000");
    run_with_memory_limit(&["plan", "ij", "4294967296x4294967296"])
        .assert_failure(1, "has more than");
}

/// A `.npy` file of this shape, with `len` bytes of zeros that occupy no disk space.
fn write_sparse_npy(directory: &TestDirectory, descr: &str, shape: &str, len: u64) -> String {
    let header = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({shape},)}}");
    let start = [&b"\x93NUMPY\x01\x00\x76\x00"[..], format!("{header:<118}").as_bytes()].concat();
    let path = directory.write(&format!("{shape}.npy"), start);
    std::fs::File::options().append(true).open(&path).unwrap().set_len(128 + len).unwrap();
    path
}

#[test]
fn files_and_results_that_do_not_fit_are_errors() {
    let directory = TestDirectory::new();
    let sum = |file: String| run_with_memory_limit(&["run", "i->", &file]);
    sum(write_sparse_npy(&directory, "<f4", "1099511627776", 16))
        .assert_failure(1, "ends after 16 of");
    sum(write_sparse_npy(&directory, "<f4", "1073741824", 4 << 30))
        .assert_failure(1, "out of memory");
    // These fit until they are widened.
    sum(write_sparse_npy(&directory, "|u1", "250000000", 250_000_000))
        .assert_failure(1, "out of memory");

    let vector = write_sparse_npy(&directory, "<f4", "30000", 120_000);
    run_with_memory_limit(&["run", "i,j->ij", &vector, &vector]).assert_failure(1, "out of memory");
    let claim = directory.write("a.safetensors", b"\xff\xff\xff\xff\xff\0\0\0{");
    sum(claim).assert_failure(1, "the limit is 100000000");
}
