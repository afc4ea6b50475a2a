//! `sweep --shard` and `merge`.

use serde_json::Value;

use crate::support::*;

const SWEEP: &str = "sweep --tokens 20..120:20 --reps 1 --arms quadratic,streamed --dtype f32";

fn in_shards(count: usize) -> Desk {
    let desk = Desk::new();
    for index in 1..=count {
        desk.run(&format!("{SWEEP} --shard {index}/{count} --out s{index}")).exits(0);
    }
    desk
}

fn cells_and_hashes(summary: &Value) -> Vec<[Value; 4]> {
    let keys = ["arm", "tokens", "status", "output_sha256"];
    list(&summary["cells"]).iter().map(|cell| keys.map(|key| cell[key].clone())).collect()
}

#[test]
fn shards_merge_into_the_whole_sweep_in_any_order() {
    let desk = in_shards(3);
    desk.run("audit s2").exits(0);
    assert_eq!(list(&desk.json("s2/summary.json")["cells"]).len(), 4);
    desk.run("merge s3 s1 s2 --out out").exits(0);
    desk.run("audit out").exits(0);
    desk.run(&format!("{SWEEP} --out whole")).exits(0);
    assert_eq!(
        cells_and_hashes(&desk.json("out/summary.json")),
        cells_and_hashes(&desk.json("whole/summary.json"))
    );
    assert_has(
        &desk.read("out/report.md"),
        &["Host of shard 1", "It measured 20 tokens and 120 tokens"],
    );

    desk.edit_json("out/manifest.json", |it| it["merged"][1]["host"]["chip"] = "another".into());
    desk.run("report out").says(&["The hosts differ"]);
    desk.run("audit out").exits(1).says(&["host.chip"]);
}

#[test]
fn a_shard_that_is_missing_doubled_foreign_or_unfinished_is_named() {
    let desk = in_shards(2);
    let refused = |shards: &str, phrase| {
        drop(desk.run(&format!("merge {shards} --out out")).exits(2).says(&[phrase]))
    };
    refused("s1", "shard 2/2 is missing");
    refused("s1 s2 s1", "shard 1/2 is doubled");
    desk.run(&format!("{SWEEP} --generate 2 --shard 2/2 --out other")).exits(0);
    refused("s1 other", "the plan differs");

    let samples = desk.read("s2/samples.jsonl");
    desk.write("s2/samples.jsonl", &samples[..samples.len() / 2]);
    refused("s1 s2", "s2 is unfinished");
    desk.run(&format!("{SWEEP} --shard 2/2 --out s2 --resume")).exits(0);
    desk.run("merge s1 s2 --out out").exits(0);
    desk.run("sweep --shard 3/2").exits(2).says(&["counting from 1"]);
}

#[test]
fn more_shards_than_lengths_leave_some_empty() {
    let desk = in_shards(7);
    desk.run("merge s1 s2 s3 s4 s5 s6 s7 --out out").exits(0);
    desk.run("audit out").exits(0);
}

#[test]
fn a_merge_that_was_cut_off_can_be_repeated_and_a_whole_one_is_kept() {
    let desk = in_shards(2);
    desk.run("merge s1 s2 --out out").exits(0);
    desk.run("merge s1 s2 --out out").exits(2).says(&["already holds an archive"]);
    std::fs::remove_file(desk.path("out/SHA256SUMS")).unwrap();
    desk.write("out/samples.jsonl", &desk.read("out/samples.jsonl")[..9000]);
    desk.run("merge s1 s2 --out out").exits(0);
    desk.run("audit out").exits(0);
}

#[test]
fn a_merged_sweep_in_half_precision_keeps_its_runs_in_f32() {
    let desk = Desk::new();
    let sweep = "sweep --tokens 20,40 --reps 1 --arms quadratic,chunked --dtype bf16 --engine cpu";
    for shard in [1, 2] {
        desk.run(&format!("{sweep} --shard {shard}/2 --out s{shard}")).exits(0);
    }
    desk.run("merge s1 s2 --out out").exits(0);
    assert_eq!(desk.json("out/summary.json")["in_f32"][1]["output"]["result"], "same");
    desk.run("audit out").exits(0);
}
