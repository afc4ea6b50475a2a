//! Logits against those that transformers and mlx-lm computed.

use crate::support::*;

const ARMS: &[&str] = &[
    "quadratic",
    "chunked",
    "streamed --window 40",
    "streamed:window=50:chunk=7:scores=held:logits=all",
    #[cfg(feature = "mlx")]
    "chunked-lazy",
];

fn matches_its_reference(name: &str) {
    let desk = Desk::with_model(name);
    for case in list(&desk.json("model/expected.json")["cases"]) {
        desk.write("ids.json", case["token_ids"].to_string());
        let tokens = list(&case["token_ids"]).len();
        let largest = list(&case["logits"]).iter().map(|it| number(it).abs()).fold(0.0, f64::max);
        // One token's routing may tip the other way in bf16, so only dense models are held to this.
        if !name.contains("moe") && !name.contains("next") {
            let line = "prefill --model model --token-ids ids.json --logits --json --arm streamed:engine=cpu:dtype=bf16:window=40";
            assert_close(&desk.run(line).json()["logits"], &case["logits"], 0.06 * largest, line);
        }
        for arm in ARMS {
            for split in if tokens > 16 { vec![0, tokens / 3, tokens - 1] } else { vec![0] } {
                let line = format!(
                    "prefill --model model --token-ids ids.json --dtype f32 --logits --json --arm {arm} --split {split}"
                );
                let result = desk.run(&line).json();
                assert_eq!(result["engine"]["name"], ENGINE);
                assert_close(
                    &result["logits"],
                    &case["logits"],
                    1e-3,
                    &format!("{tokens} tokens, {line}"),
                );
                if let Some(greedy) = case.get("greedy") {
                    assert_eq!(&result["generated"], greedy, "{line}");
                }
            }
        }
    }
}

macro_rules! references {
    ($($name:ident)*) => {$(
        #[test]
        fn $name() {
            matches_its_reference(&stringify!($name).replace("qwen3_5", "qwen3.5").replace('_', "-"));
        }
    )*};
}

references!(
    granite_dense_bf16 granite_moe_bf16 granite_moe_mlx_8bit
    mamba2_f32 mamba2_grouped_bf16 mamba2_original_layout
    nemotron_dense_clamped_f16 nemotron_latent_moe_bf16 nemotron_moe_bf16
    nemotron_moe_mlx_4bit nemotron_moe_mlx_mixed nemotron_moe_mlx_mxfp4
    llama3_bf16 qwen3_bf16 qwen3_moe_bf16 qwen3_next_bf16 qwen3_next_mlx_4bit
    qwen3_5_dense_bf16 qwen3_5_dense_mlx_8bit qwen3_5_moe_bf16 qwen3_5_moe_mlx_4bit
    bamba_bf16 falcon_h1_grouped_norm_bf16 falcon_h1_plain_gate_bf16 falcon_h1_mlx_4bit
);

const ON_CPU: &str = "prefill --engine cpu --arm chunked --tokens 700 --logits --json";

#[test]
fn the_thread_count_does_not_change_a_bit() {
    let desk = Desk::with_model("qwen3.5-moe-bf16");
    for model in ["demo", "model", "demo --dtype bf16", "model --dtype bf16"] {
        let hash = |threads| {
            let mut command = desk.command(&format!("{ON_CPU} --model {model}"));
            Ran::of(command.env("RAYON_NUM_THREADS", threads)).json()["logits_sha256"].clone()
        };
        assert_eq!([hash("2"), hash("7")], [hash("1"), hash("1")]);
    }
}

#[test]
fn every_simd_path_here_agrees_with_the_portable_one() {
    for name in [
        "nemotron-moe-mlx-mixed",
        "nemotron-moe-mlx-mxfp4",
        "nemotron-dense-clamped-f16",
        "granite-moe-bf16",
        "qwen3-next-mlx-4bit",
    ] {
        let desk = Desk::with_model(name);
        // Seeded ids need no tokenizer process, which could not start under an emulator.
        std::fs::remove_file(desk.path("model/tokenizer.json")).unwrap();
        let on = |path: &str| {
            Ran::of(desk.command(&format!("{ON_CPU} --model model")).env("SSD_BENCH_SIMD", path))
        };
        let refusal = on("none").exits(2).stderr;
        let portable = on("portable").json();
        for path in refusal.rsplit(": ").next().unwrap().trim().split(", ") {
            let result = on(path).json();
            assert_has(&result["engine"]["device"], &[path]);
            assert_close(&result["logits"], &portable["logits"], 1e-3, path);
        }
    }
}

#[cfg(feature = "mlx")]
#[test]
fn chunked_agrees_with_quadratic_in_half_types() {
    // Of the largest logit. Without experts, no rounding can flip a route.
    for (model, dtype, tolerance) in
        [("nemotron-dense-clamped-f16", "f16", 5e-3), ("mamba2-grouped-bf16", "bf16", 4e-2)]
    {
        let desk = Desk::with_model(model);
        let run = |arm| {
            desk.run(&format!("prefill --model model --tokens 149 --logits --json --arm {arm}"))
                .json()
        };
        let (quadratic, chunked) = (run("quadratic"), run("chunked"));
        assert_eq!(chunked["dtype"], dtype);
        let largest =
            list(&quadratic["logits"]).iter().map(|logit| number(logit).abs()).fold(0.0, f64::max);
        assert_close(&chunked["logits"], &quadratic["logits"], tolerance * largest, dtype);
    }
}
