//! `estimate`.

use crate::support::*;

#[test]
fn presets_have_the_published_parameter_counts() {
    let published = [
        ("nemotron-3-nano-30b-a3b", 31_577_937_344u64),
        ("nemotron-h-8b", 8_100_852_736),
        ("granite-4.0-h-350m", 340_332_224),
        ("mamba2-130m", 128_989_632),
        ("qwen3.5-35b-a3b", 34_660_610_688),
        ("qwen3.5-27b", 26_895_998_464),
    ];
    for (preset, parameters) in published {
        assert_eq!(
            Desk::new().run(&format!("estimate --model {preset} --json")).json()["parameters"],
            parameters
        );
    }
}

#[test]
fn the_longest_prompt_fits_and_one_more_token_does_not() {
    let estimate = |flags: &str| {
        Desk::new().run(&format!("estimate --model nemotron-3-nano-30b-a3b --bits 4 --engine mlx --device metal --json {flags}")).json()
    };
    let answer = estimate("--budget 48GiB");
    assert_eq!(
        [&answer["calibrated"], &answer["weights_bytes"]],
        [&false.into(), &serde_json::json!(17_775_339_392u64)]
    );
    assert_eq!(answer["max_tokens"]["streamed"], 262_144 - 8);
    let longest = number(&answer["max_tokens"]["quadratic"]);
    let around = estimate(&format!("--arms quadratic --tokens {longest},{}", longest + 1.0));
    let fits = list(&around["cells"])
        .iter()
        .map(|cell| number(&cell["upper_bytes"]) <= 48.0 * 1024.0 * MIB);
    assert_eq!(fits.collect::<Vec<_>>(), [true, false]);
    assert_eq!(estimate("--budget 8GiB")["max_tokens"]["streamed"], 0);
}

#[test]
fn a_config_alone_gives_the_stored_weights() {
    for name in [
        "nemotron-moe-mlx-mixed",
        "granite-moe-mlx-8bit",
        "mamba2-original-layout",
        "qwen3.5-moe-mlx-4bit",
        "falcon-h1-mlx-4bit",
    ] {
        let desk = Desk::with_model(name);
        desk.write("alone.json", desk.read("model/config.json"));
        let predicted =
            number(&desk.run("estimate --model alone.json --json").json()["weights_bytes"]);
        let stored = number(
            &desk.run("prefill --model model --arm chunked --tokens 1 --json").json()["weights_bytes"],
        );
        // A config does not say in which type the router's bias is stored.
        assert!(
            (0.0..=32.0).contains(&(predicted - stored)),
            "{name}: {predicted} against {stored}"
        );
    }
}

#[test]
fn the_largest_buffer_at_the_peak_is_named() {
    let desk = Desk::with_model("llama3-bf16");
    let largest = |flags: &str| {
        desk.run(&format!("estimate --engine cpu --tokens 2000 --json {flags}")).json()["cells"][0]
            ["largest_buffer"]
            .clone()
    };
    assert_eq!(
        largest("--model model --arms quadratic"),
        "attention scores f32[4, 2000, 2000] in layer 0"
    );
    assert_eq!(
        largest("--model qwen3.5-27b --arms quadratic"),
        "decay matrices f32[48, 2000, 2000] in layer 0"
    );
    assert_eq!(
        largest("--model qwen3.5-27b --arms chunked:logits=all"),
        "logits f32[2000, 248320]"
    );
}

#[test]
fn an_option_that_does_nothing_is_flagged() {
    let answer = Desk::with_model("llama3-bf16")
        .run("estimate --model model --arms chunked:chunk=16,streamed --json")
        .json();
    assert_eq!(list(&answer["warnings"]).len(), 1);
    assert_has(&answer["warnings"], &["chunked:chunk=16, `chunk` does nothing"]);
}
