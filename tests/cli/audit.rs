//! `audit`, on copies of the frozen archive of format 1.

use std::fs;

use crate::support::*;

const LOG: &str = "out/logs/2-chunked-259-rep1.log";

pub fn frozen() -> Desk {
    let desk = Desk::new();
    desk.copy(&in_repository("tests/archives/format-1"), "out");
    desk
}

#[track_caller]
fn caught(forge: impl FnOnce(&Desk), phrases: &[&str]) {
    let desk = frozen();
    forge(&desk);
    desk.rewrite_checksums();
    desk.run("audit out").exits(1).says(phrases);
}

#[test]
fn the_frozen_archive_passes() {
    frozen().run("audit out").exits(0).says(&["mismatches: 0", "own verdict is pass"]);
}

#[test]
fn a_changed_file_fails_its_checksum() {
    let desk = frozen();
    desk.write("out/manifest.json", desk.read("out/manifest.json") + " ");
    desk.run("audit out").exits(1).says(&["manifest.json does not match its checksum"]);
}

fn halve_a_median(desk: &Desk) {
    desk.edit_json("out/summary.json", |it| {
        it["cells"][1]["process_peak_bytes"]["median"] = 4_000_000.into()
    });
}

#[test]
fn an_edited_median_is_caught_despite_new_checksums() {
    caught(halve_a_median, &["cells[1].process_peak_bytes.median is 4000000"]);
}

#[test]
fn a_deleted_sample_is_caught_even_after_a_new_report() {
    caught(
        |desk| desk.edit_samples(|all| drop(all.remove(1))),
        &["chunked at 131 tokens, repetition 1 is missing"],
    );
    let drop_last = |desk: &Desk| {
        desk.edit_samples(|all| drop(all.pop()));
        desk.run("report out").exits(1);
    };
    caught(drop_last, &["belongs to no sample"]);
}

#[test]
fn doubled_samples_and_processes_are_caught() {
    caught(|desk| desk.edit_samples(|all| all.push(all[0].clone())), &["is doubled"]);
    caught(
        |desk| desk.edit_samples(|all| all[1]["run"] = all[0]["run"].clone()),
        &["is used twice"],
    );
}

#[test]
fn samples_are_held_against_their_logs() {
    caught(
        |desk| desk.write(LOG, desk.read(&LOG.replace("rep1", "rep2"))),
        &["is the log of chunked at 259 tokens, repetition 2"],
    );
    caught(
        |desk| desk.edit_samples(|all| all[1]["process_peak_bytes"] = 5.into()),
        &["process_peak_bytes is 5", "by its log"],
    );
    caught(|desk| fs::remove_dir_all(desk.path("out/logits")).unwrap(), &["its logits"]);
}

#[test]
fn missing_foreign_and_miscounted_markers_are_unattributed() {
    for (from, to) in [
        ("\"blocks\":9", "\"blocks\":3"),
        ("\"arm\":\"chunked\",\"chunk", "\"arm\":\"quadratic\",\"chunk"),
        ("{\"ssd_bench\":\"scan\"", ""),
    ] {
        caught(
            |desk| desk.write(LOG, desk.read(LOG).replacen(from, to, 1)),
            &["status is \"ok\", but is \"unattributed\""],
        );
    }
}

#[test]
fn rendered_files_are_redone_only_by_the_version_that_wrote_them() {
    let desk = frozen();
    desk.run("report out").exits(0);
    desk.write("out/report.md", "Everything is fine.");
    desk.rewrite_checksums();
    desk.run("audit out").exits(1).says(&["report.md is not what the samples give"]);

    desk.edit_json("out/summary.json", |it| it["tool_version"] = "0.0.1".into());
    desk.rewrite_checksums();
    desk.run("audit out").exits(0).says(&["checked by checksum only"]);
    halve_a_median(&desk);
    desk.rewrite_checksums();
    desk.run("audit out").exits(1).says(&["cells[1].process_peak_bytes.median"]);
}

#[test]
fn a_newer_format_is_refused() {
    let desk = frozen();
    desk.write("out/manifest.json", r#"{"format": 2}"#);
    for command in ["audit out", "report out", "compare out out"] {
        desk.run(command).exits(2).says(&["format 2", "upgrade ssd-bench"]);
    }
}
