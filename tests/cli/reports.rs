//! The rendered files.

use std::fs;

use crate::audit::frozen;
use crate::support::*;

#[test]
fn report_rebuilds_every_file_byte_for_byte() {
    let desk = Desk::new();
    desk.sweep("--tokens 40,80 --reps 1 --dtype f32", 0);
    let sums = desk.read("out/SHA256SUMS");
    for name in desk.files("out").iter().filter(|name| {
        !name.contains('/') && !["manifest.json", "samples.jsonl"].contains(&name.as_str())
    }) {
        fs::remove_file(desk.path("out").join(name)).unwrap();
    }
    desk.run("report out").exits(0);
    assert_eq!(desk.read("out/SHA256SUMS"), sums);
    assert_has(
        &sums,
        &[
            "report.html",
            "summary.csv",
            "peak.svg",
            "above-weights.svg",
            "timeline.svg",
            "speed.svg",
        ],
    );
}

#[test]
fn hostile_names_stay_text_and_stay_inside() {
    let desk = Desk::with_plan(
        &["<script>", "a|b", "../x", "=1+1"].map(|name| arm("command", name, &["say=x"])).concat(),
    );
    desk.sweep("plan.toml --tokens 1,2 --reps 1", 0);
    assert_eq!(desk.files("out/logs").len(), 8);
    assert!(desk.files("").iter().all(|name| name == "plan.toml" || name.starts_with("out/")));
    for name in ["report.html", "report.md", "peak.svg"] {
        let text = desk.read(&format!("out/{name}"));
        assert!(text.contains("&lt;script&gt;") && !text.contains("<script"), "{name}");
    }
    assert_has(&desk.read("out/report.md"), &["| a\\|b |"]);
    assert_has(&desk.read("out/summary.csv"), &["\n'=1+1,1,"]);
    desk.run("audit out").exits(0);
}

#[test]
fn a_saving_is_never_rounded_to_all_or_nothing() {
    let desk = frozen();
    for (before, after, phrases) in [
        (4096u64, 17, ["99.6% less", " 99.6% "]),
        (65536, 17, ["99.97% less", " 99.97% "]),
        (16384, 16392, ["0.05% more", "rose"]),
        (100, 200, ["100% more", " 100.0% more "]),
    ] {
        desk.edit_samples(|all| {
            for sample in all {
                let mib = if sample["arm"] == "quadratic" { before } else { after };
                sample["process_peak_bytes"] = (mib << 20).into();
            }
        });
        desk.run("report out").exits(0).says(&phrases);
    }
}

#[test]
fn swapping_a_busy_host_and_a_mac_without_metal_are_said() {
    let desk = frozen();
    desk.edit_samples(|all| {
        all[0]["run"]["host_load"]["swapped"] = true.into();
        all[1]["run"]["host_load"]["other_cores"] = 1.5.into();
    });
    desk.edit_json("out/manifest.json", |it| {
        it["host"]["os"] = "macos".into();
        it["host"]["architecture"] = "aarch64".into();
    });
    desk.run("report out").exits(0).says(&["the host was swapping", "DOES NOT MEASURE METAL"]);
    assert_has(&desk.read("out/report.md"), &["no claim: busy host", "physical footprint"]);
}

#[test]
fn no_name_mentions_anyone_or_breaks_a_file() {
    let name = "@octocat #1 \u{ffff}";
    let desk = Desk::with_plan(
        &(arm("command", name, &["say=x"])
            + &arm("command", "b", &["warn=\u{1b}[31mred", "exit=3"])),
    );
    desk.sweep("plan.toml --tokens 1,2 --reps 1", 1);
    for file in ["report.html", "report.md", "summary.csv", "peak.svg"] {
        let text = desk.read(&format!("out/{file}"));
        assert!(text.contains("octocat") && !text.contains(['\u{1b}', '\u{ffff}']), "{file}");
    }
    assert_has(&desk.read("out/report.md"), &["@&#8203;octocat \\#&#8203;1"]);
    desk.run("audit out").exits(0);
}

#[test]
fn exports_hold_each_measured_cell_and_write_nothing() {
    let desk = frozen();
    let (files, summary) = (desk.files("out"), desk.json("out/summary.json"));
    let peak = &cell(&summary, "chunked", 259)["process_peak_bytes"];

    let entries = desk.run("report out --export github-benchmark").json();
    let is_it = |it: &&serde_json::Value| it["name"] == "chunked at 259 tokens: process peak";
    let entry = list(&entries).iter().find(is_it).unwrap();
    assert_eq!((&entry["value"], entry["unit"].as_str()), (&peak["median"], Some("bytes")));

    let metrics = desk.run("report out --export bencher").json();
    assert_eq!(metrics.as_object().unwrap().len(), 4);
    let metric = &metrics["chunked at 259 tokens"]["process-peak"];
    for (theirs, ours) in [("value", "median"), ("lower_value", "min"), ("upper_value", "max")] {
        assert_eq!(number(&metric[theirs]), number(&peak[ours]));
    }
    let newer = desk.run("report out --export bencher-v1").json();
    assert_eq!(newer["chunked at 259 tokens"][0]["measures"]["process-peak"], *metric);
    assert_eq!((desk.files("out"), desk.json("out/summary.json")), (files, summary));
}

#[test]
fn a_report_opens_with_the_evidence_and_holds_its_plan_without_secrets() {
    let talker = arm("command", "a", &[r#"say={"ssd_bench": "marker", "text": "8 chunks"}"#]);
    let plan = format!("# hunter2hunter2\n{talker}env.API_TOKEN = 'sesame-sesame'\n");
    let desk = Desk::with_plan(&plan);
    desk.sweep("plan.toml --tokens 1,2 --reps 1 --require chunks --forbid '1:one block'", 0);
    let report = desk.read("out/report.md");
    let (opening, _) = report.split_once("<details>").unwrap();
    assert_has(
        opening,
        &["Verdict: pass", "\"8 chunks\"", "nothing matched /one block/", "sweep plan.toml"],
    );
    assert_eq!(report.matches("<details>").count(), report.matches("</details>").count());
    let kept = desk.read("out/plan.toml");
    assert!(
        kept.contains("API_TOKEN") && !kept.contains("sesame") && !kept.contains("hunter2"),
        "{kept}"
    );
    desk.run("sweep plan.toml --tokens 1 --forbid chunks").exits(1).says(&["forbidden marker"]);
    desk.run("sweep plan.toml --require 2:chunks").exits(2).says(&["names no arm"]);
}

#[test]
fn one_cause_of_many_failures_is_quoted_once() {
    let desk = Desk::with_plan(&arm("command", "a", &["each={rep}:9", "exit=7"]));
    desk.sweep("plan.toml --tokens 1,2,3 --reps 1", 1);
    let report = desk.read("out/report.md");
    assert_eq!(report.matches("exited with status 7").count(), 1, "{report}");
}

#[test]
fn a_synthetic_models_recipe_makes_the_same_weights() {
    let desk = Desk::with_model("mamba2-f32");
    desk.run("synth model/config.json --seed 5 --out noise").exits(0);
    desk.sweep("--model noise --arms chunked --tokens 9 --reps 1", 0);
    assert_eq!(desk.json("out/manifest.json")["prompts"]["source"], "built_in_text");
    assert_has(
        &desk.read("out/report.md"),
        &["ssd-bench synth synthetic-model.json --seed 5 --out noise"],
    );
    desk.run("synth out/synthetic-model.json --seed 5 --out again").exits(0);
    Ran::of(desk.program("diff").args(["-r", "noise", "again"])).exits(0);
}
