//! `doctor`, on the host that runs the tests.

use crate::support::*;

#[test]
fn every_probe_reads_what_was_held() {
    let diagnosis = Desk::new().run("doctor --json").json();
    let judged = list(&diagnosis["probes"]).iter().filter(|probe| probe["result"] != "not_judged");
    let errors: Vec<_> =
        judged.map(|it| number(&it["read_bytes"]) / number(&it["expected_bytes"])).collect();
    assert!(
        errors.len() >= 3 && errors.iter().all(|ratio| (0.9..1.1).contains(ratio)),
        "{diagnosis}"
    );
    assert!(
        !list(&diagnosis["estimates"]).is_empty() && !list(&diagnosis["cannot_measure"]).is_empty()
    );
}

#[test]
fn a_peak_on_metal_above_its_bound_fails() {
    let desk = crate::outside_arms::desk_with("Metal", serde_json::Value::Null);
    let script = desk.read("python");
    // The stand-in's dry run holds 1,028 MiB.
    for (measured_mib, result) in [(1030u64, "right"), (2000, "off")] {
        let line =
            serde_json::json!({"ssd_bench": "result", "allocator_peak_bytes": measured_mib << 20});
        desk.write("python", script.replace("*) echo", &format!("*) echo '{line}'; echo")));
        let ran = desk.run("doctor --json --arms mlx-lm --python ./python");
        let diagnosis: serde_json::Value = serde_json::from_str(&ran.stdout).expect(&ran.stderr);
        assert_eq!(diagnosis["estimates"][0]["result"], result);
        assert!(result == "right" || ran.code == Some(1));
    }
}
