//! `synth`.

use std::fs;

use crate::support::*;

#[test]
fn every_family_is_written_and_swept_as_synthetic() {
    for (name, flags) in [
        ("nemotron-latent-moe-bf16", "--bits 3"),
        ("granite-moe-bf16", "--layers 2"),
        ("mamba2-original-layout", ""),
        ("nemotron-moe-mlx-mxfp4", ""),
        ("llama3-bf16", "--bits 6"),
        ("qwen3-moe-bf16", "--bits 4 --layers 1"),
        ("qwen3-next-bf16", ""),
        ("qwen3.5-moe-bf16", "--layers 3"),
        ("qwen3.5-dense-bf16", "--bits 8"),
        ("bamba-bf16", "--layers 1"),
        ("falcon-h1-plain-gate-bf16", "--bits 5"),
    ] {
        let desk = Desk::with_model(name);
        desk.run(&format!("synth model/config.json --out noise {flags}")).exits(0);
        let summary = desk.sweep("--model noise --tokens 37 --reps 1 --dtype f32", 0);
        assert_eq!(summary["synthetic_weights"], true);
        assert_eq!(desk.json("out/manifest.json")["prompts"]["source"], "built_in_text");
        for file in ["report.md", "report.html", "peak.svg", "summary.csv"] {
            assert_has(&desk.read(&format!("out/{file}")), &["synthetic"]);
        }
    }
}

#[test]
fn the_seed_decides_the_bytes() {
    let desk = Desk::with_model("nemotron-moe-bf16");
    let bytes = |out: &str, seed: u32| {
        desk.run(&format!("synth model/config.json --bits 4 --out {out} --seed {seed}")).exits(0);
        fs::read(desk.path(out).join("model.safetensors")).unwrap()
    };
    let first = bytes("a", 1);
    assert!(first == bytes("b", 1) && first != bytes("c", 2));
    desk.run("synth model/config.json --out a").exits(2).says(&["already holds something"]);
}

#[test]
fn activations_stay_finite_through_52_layers() {
    let desk = Desk::with_model("nemotron-moe-bf16");
    desk.edit_json("model/config.json", |it| {
        it["layers_block_type"] = ["mamba", "moe", "attention", "mlp"].repeat(13).into()
    });
    desk.run("synth model/config.json --bits 4 --out noise").exits(0);
    let result =
        desk.run("prefill --model noise --arm chunked --tokens 100 --logits --json").json();
    let largest =
        list(&result["logits"]).iter().map(|logit| number(logit).abs()).fold(0.0, f64::max);
    assert!((1.0..20.0).contains(&largest), "{largest}");
}

#[test]
fn nothing_is_left_of_a_checkpoint_that_does_not_fit() {
    let desk = Desk::with_model("mamba2-f32");
    let limited = "ulimit -f 16; exec \"$0\" synth model/config.json --out parent/noise";
    Ran::of(desk.program("sh").args(["-c", limited, BINARY])).exits(2).says(&["was not written"]);
    fs::create_dir(desk.path("parent/.ssd-bench-synth-killed")).unwrap();
    desk.edit_json("model/config.json", |it| {
        it["vocab_size"] = 4_000_000.into();
        it["hidden_size"] = 4_000_000.into();
    });
    desk.run("synth model/config.json --out parent/noise").exits(2).says(&["needs", "free"]);
    assert_eq!(fs::read_dir(desk.path("parent")).unwrap().count(), 0);
}
