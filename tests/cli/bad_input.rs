//! Bad input exits 2 with the file and the cause, before any sample starts.

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

const SHARD: &str = "model/model-00002-of-00002.safetensors";

#[track_caller]
fn refused(desk: &Desk, arguments: &str, phrases: &[&str]) {
    desk.run(&format!("sweep --out out {arguments}")).exits(2).says(phrases);
    assert!(!desk.path("out").exists());
}

#[test]
fn damaged_shards() {
    let desk = Desk::with_model("nemotron-moe-bf16");
    let whole = fs::read(desk.path(SHARD)).unwrap();
    let damages: [(&[u8], &str); 5] = [
        (&whole[..whole.len() - 1], "cut off"),
        (&whole[..100], "cut off"),
        (b"", "cut off"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (&[0x7F; 64], "past the limit"),
    ];
    for (bytes, cause) in damages {
        desk.write(SHARD, bytes);
        refused(&desk, "--model model", &[SHARD, cause]);
    }
    fs::remove_file(desk.path(SHARD)).unwrap();
    refused(&desk, "--model model", &[SHARD, "download it again"]);
}

#[test]
fn configs_that_are_wrong_or_unsupported() {
    let changes: [(&str, &str, Value, &str); 15] = [
        ("nemotron-moe-bf16", "chunk_size", json!(0), "`chunk_size` is 0"),
        ("nemotron-moe-bf16", "model_type", json!("jamba"), "`jamba` is not supported"),
        ("nemotron-moe-bf16", "ssm_state_size", json!(32), "has the shape"),
        ("nemotron-moe-bf16", "n_groups", json!(3), "must divide"),
        ("nemotron-moe-bf16", "mlp_hidden_act", json!("gelu"), "`mlp_hidden_act`"),
        ("nemotron-moe-bf16", "attention_bias", json!(true), "`attention_bias`"),
        ("nemotron-moe-bf16", "sliding_window", json!(64), "sliding-window"),
        (
            "nemotron-moe-bf16",
            "quantization_config",
            json!({"quant_method": "fp8"}),
            "fp8 is not supported",
        ),
        (
            "nemotron-moe-mlx-4bit",
            "quantization",
            json!({"bits": 4, "mode": "nvfp4"}),
            "`nvfp4` is not supported",
        ),
        ("granite-dense-bf16", "position_embedding_type", json!("rope"), "rotary"),
        ("mamba2-f32", "num_hidden_layers", json!(1u64 << 40), "limit of 1024"),
        ("mamba2-f32", "num_hidden_layers", json!(2), "has no place"),
        ("mamba2-f32", "time_step_limit", json!([1, 0]), "`time_step_limit`"),
        ("mamba2-original-layout", "attn_layer_idx", json!([1]), "rotary"),
        ("mamba2-original-layout", "ssm_cfg", json!({}), "Mamba1"),
    ];
    for (model, key, value, cause) in changes {
        let desk = Desk::with_model(model);
        desk.edit_json("model/config.json", |config| config[key] = value);
        refused(&desk, "--model model", &["config.json", cause]);
    }
}

#[test]
fn other_weight_formats_are_refused_by_name() {
    let desk = Desk::with_model("mamba2-f32");
    fs::rename(desk.path("model/model.safetensors"), desk.path("model/pytorch_model.bin")).unwrap();
    refused(&desk, "--model model", &["pickled", "safetensors"]);
    desk.write("model.gguf", "GGUF");
    refused(&desk, "--model model.gguf", &["GGUF"]);
}

#[test]
fn published_spellings_of_a_config_are_read_alike() {
    let desk = Desk::with_model("nemotron-moe-bf16");
    let hash = || {
        desk.run("prefill --model model --arm chunked --tokens 40 --json").json()["logits_sha256"]
            .clone()
    };
    let before = hash();
    desk.edit_json("model/config.json", |config| {
        let keys = config.as_object_mut().unwrap();
        keys.remove("layers_block_type");
        keys.insert("hybrid_override_pattern".into(), "MEM*E".into());
        keys.insert("time_step_limit".into(), json!([0, "BARE"]));
        for (from, to) in [
            ("head_dim", "attention_head_dim"),
            ("layer_norm_epsilon", "rms_norm_eps"),
            ("dtype", "torch_dtype"),
        ] {
            let value = keys.remove(from).unwrap();
            keys.insert(to.into(), value);
        }
    });
    let text = desk.read("model/config.json").replace("\"BARE\"", "Infinity").replace('\n', "\r\n");
    desk.write("model/config.json", format!("\u{feff}{text}"));
    assert_eq!(hash(), before);
}

#[test]
fn prompts_that_do_not_fit_the_model() {
    let desk = Desk::with_model("granite-dense-bf16");
    refused(&desk, "--model model --tokens 16,2049", &["past the context of 2,048"]);
    for (ids, cause) in
        [("[1, 256]", "outside the vocabulary"), ("[]", "no token ids"), ("[-1]", "JSON array")]
    {
        desk.write("ids.json", ids);
        desk.run("prefill --model model --arm chunked --token-ids ids.json")
            .exits(2)
            .says(&["ids.json", cause]);
    }
}

#[test]
fn absurd_flags() {
    let desk = Desk::new();
    refused(&desk, "--tokens 1000000000", &["limit"]);
    refused(&desk, "--tokens 1..1000000:1", &["limit of 1024"]);
    desk.write("nul.txt", "a\0b\0".repeat(900));
    refused(&desk, "--tokens 8 --prompt-file nul.txt", &["nul.txt", "NUL bytes"]);
    refused(&desk, "--reps 0", &["reps"]);
    refused(&desk, "--chunk-size 0", &["--chunk-size"]);
    refused(&desk, "--budget lots", &["20GiB"]);
    refused(&desk, "--arms chunkd", &["did you mean `chunked`"]);
    refused(&desk, "--arms chunked,chunked", &["two arms"]);
    refused(&desk, "--model nowhere", &["no folder nowhere", "qwen3.5-27b"]);
    refused(
        &desk,
        "--arms chunked:kv_bits=4",
        &["no setting `kv_bits`: choose from chunk, window"],
    );
}

#[test]
fn an_out_that_holds_something_else_is_left_alone() {
    let desk = Desk::with_model("mamba2-f32");
    let before = desk.files("model");
    for flags in ["", "--resume"] {
        desk.run(&format!("sweep --out model {flags}"))
            .exits(2)
            .says(&["model already holds something else"]);
    }
    assert_eq!(desk.files("model"), before);
}

#[test]
fn mistakes_in_a_plan_name_their_line() {
    let mistakes: [(&str, &[&str]); 8] = [
        ("\n", &["plan.toml is empty"]),
        ("reps = 1\ntokns = [1]", &["line 2", "did you mean `tokens`"]),
        ("[[arm]]\nname = 'a'\ncomand = ['true']", &["line 3", "did you mean `command`"]),
        (
            "[[arm]]\nname = 'a'\ncommand = [\n'true',\n'{token}']",
            &["line 5", "did you mean `tokens`"],
        ),
        (
            "[[arm]]\nname = 'a'\ncommand = ['true']\nrequire = ['(']",
            &["line 4", "regular expression"],
        ),
        ("[[arm]]\nname = 'a'\ncommand = 'true x'", &["line 3", "write a list"]),
        ("[[arm]]\nname = 'a'\nserver = ['true']", &["line 1", "{port}"]),
        ("[[arm]]\nname = 'a'\ncommand = ['./absent']", &["./absent", "not an executable"]),
    ];
    for (plan, phrases) in mistakes {
        refused(&Desk::with_plan(plan), "plan.toml", phrases);
    }
}
