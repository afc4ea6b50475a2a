"""Write synthetic Q4_0 weights for llama.cpp, in the shape of Nemotron-H, Qwen3.5, Llama or GLM."""

import argparse
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

try:
    import gguf
    import numpy as np
except ImportError as missing:
    raise SystemExit(f"{missing.name} is missing: run `harness/setup gguf`") from missing

Config = dict[str, Any]
# A tensor's name and shape, and the range of its values unless it is quantized.
Tensor = tuple[str, tuple[int, ...], tuple[float, float] | None]
GAIN = (0.9, 1.1)
Q4_0_BLOCK = np.dtype([("scale", "<f2"), ("codes", "u1", 16)])


def describe_any(writer: gguf.GGUFWriter, config: Config) -> None:
    writer.add_name("synthetic weights")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])


def describe_tokenizer(writer: gguf.GGUFWriter, size: int) -> None:
    """It spells any text in bytes. Those past ASCII print nothing, so that any reply is text."""
    kinds = gguf.TokenType
    tokens = {"<unk>": kinds.UNKNOWN, "<s>": kinds.CONTROL, "</s>": kinds.CONTROL}
    tokens |= {f"<0x{it:02X}>": kinds.BYTE if it < 128 else kinds.UNUSED for it in range(256)}
    tokens |= {f"▁word{it}": kinds.NORMAL for it in range(size - len(tokens))}
    if len(tokens) > size:
        raise SystemExit(f"vocab_size must be at least {len(tokens)}")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))


def mlp(config: Config) -> list[Tensor]:
    hidden, width = config["hidden_size"], config["intermediate_size"]
    down: Tensor = ("ffn_down.weight", (hidden, width), None)
    if config["model_type"] == "glm4":
        return [("ffn_up.weight", (2 * width, hidden), None), down]
    return [(f"ffn_{name}.weight", (width, hidden), None) for name in ("gate", "up")] + [down]


def attention(config: Config, is_gated: bool = False) -> list[Tensor]:
    hidden, queries = config["hidden_size"], config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    return [
        ("attn_q.weight", ((1 + is_gated) * queries, hidden), None),
        ("attn_k.weight", (keys, hidden), None),
        ("attn_v.weight", (keys, hidden), None),
        ("attn_output.weight", (hidden, queries), None),
    ]


def describe_dense(writer: gguf.GGUFWriter, config: Config) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    if "intermediate_size" in config:
        writer.add_feed_forward_length(config["intermediate_size"])


def dense_layers(config: Config) -> Iterator[list[Tensor]]:
    norms = ["ffn"] + ["post_attention", "post_ffw"] * (config["model_type"] == "glm4")
    gains: list[Tensor] = [(f"{it}_norm.weight", (config["hidden_size"],), GAIN) for it in norms]
    return (attention(config) + mlp(config) + gains for _ in range(config["num_hidden_layers"]))


def describe_nemotron(writer: gguf.GGUFWriter, config: Config) -> None:
    pattern = config["hybrid_override_pattern"]

    def only_in(kind: str, key: str) -> list[int]:
        return [config[key] if letter == kind else 0 for letter in pattern]

    settings = {
        writer.add_block_count: len(pattern),
        writer.add_layer_norm_eps: config["layer_norm_epsilon"],
        writer.add_layer_norm_rms_eps: config["layer_norm_epsilon"],
        writer.add_head_count_kv: only_in("*", "num_key_value_heads"),
        writer.add_feed_forward_length: only_in("E", "moe_intermediate_size"),
        writer.add_ssm_time_step_rank: config["mamba_num_heads"],
        writer.add_ssm_inner_size: config["mamba_num_heads"] * config["mamba_head_dim"],
        writer.add_ssm_group_count: config["n_groups"],
        writer.add_ssm_state_size: config["ssm_state_size"],
        writer.add_ssm_conv_kernel: config["conv_kernel"],
        writer.add_expert_count: config["n_routed_experts"],
        writer.add_expert_used_count: config["num_experts_per_tok"],
        writer.add_expert_shared_count: config["n_shared_experts"],
        writer.add_expert_feed_forward_length: config["moe_intermediate_size"],
        writer.add_expert_shared_feed_forward_length: config["moe_shared_expert_intermediate_size"],
        writer.add_expert_weights_norm: config["norm_topk_prob"],
        writer.add_expert_weights_scale: config["routed_scaling_factor"],
    }
    for add, value in settings.items():
        add(value)


def nemotron_layers(config: Config) -> Iterator[list[Tensor]]:
    hidden, heads, groups = config["hidden_size"], config["mamba_num_heads"], config["n_groups"]
    inner = heads * config["mamba_head_dim"]
    channels = inner + 2 * groups * config["ssm_state_size"]
    experts, width = config["n_routed_experts"], config["moe_intermediate_size"]
    shared = config["moe_shared_expert_intermediate_size"]
    blocks: dict[str, list[Tensor]] = {
        "M": [
            ("ssm_in.weight", (inner + channels + heads, hidden), None),
            ("ssm_conv1d.weight", (channels, config["conv_kernel"]), (-0.5, 0.5)),
            ("ssm_conv1d.bias", (channels,), (-0.1, 0.1)),
            ("ssm_dt.bias", (heads,), (-6.9, -2.3)),
            ("ssm_a", (heads, 1), (-16, -1)),
            ("ssm_d", (heads, 1), GAIN),
            ("ssm_norm.weight", (groups, inner // groups), GAIN),
            ("ssm_out.weight", (hidden, inner), None),
        ],
        "*": attention(config),
        "E": [
            ("ffn_gate_inp.weight", (experts, hidden), (-0.03, 0.03)),
            ("exp_probs_b.bias", (experts,), (0, 0)),
            ("ffn_up_exps.weight", (experts, width, hidden), None),
            ("ffn_down_exps.weight", (experts, hidden, width), None),
            ("ffn_up_shexp.weight", (shared, hidden), None),
            ("ffn_down_shexp.weight", (hidden, shared), None),
        ],
    }
    return (blocks[kind] for kind in config["hybrid_override_pattern"])


def describe_qwen(writer: gguf.GGUFWriter, config: Config) -> None:
    rope, value_heads = config["rope_parameters"], config["linear_num_value_heads"]
    describe_dense(writer, config)
    writer.add_rope_dimension_count(int(config["head_dim"] * rope["partial_rotary_factor"]))
    writer.add_rope_dimension_sections([*rope["mrope_section"], 0])
    writer.add_ssm_time_step_rank(value_heads)
    writer.add_ssm_inner_size(value_heads * config["linear_value_head_dim"])
    writer.add_ssm_group_count(config["linear_num_key_heads"])
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    if "num_experts" not in config:
        return
    writer.add_expert_count(config["num_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
    writer.add_expert_shared_feed_forward_length(config["shared_expert_intermediate_size"])


def qwen_layers(config: Config) -> Iterator[list[Tensor]]:
    hidden, head_size = config["hidden_size"], config["head_dim"]
    heads, value_size = config["linear_num_value_heads"], config["linear_value_head_dim"]
    inner = heads * value_size
    channels = inner + 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]
    mixers: dict[str, list[Tensor]] = {
        "linear_attention": [
            ("attn_qkv.weight", (channels, hidden), None),
            ("attn_gate.weight", (inner, hidden), None),
            ("ssm_conv1d.weight", (channels, config["linear_conv_kernel_dim"]), (-0.5, 0.5)),
            ("ssm_dt.bias", (heads,), (-6.9, -2.3)),
            ("ssm_a", (heads,), (-16, -1)),
            ("ssm_beta.weight", (heads, hidden), None),
            ("ssm_alpha.weight", (heads, hidden), None),
            ("ssm_norm.weight", (value_size,), GAIN),
            ("ssm_out.weight", (hidden, inner), None),
        ],
        "full_attention": [
            *attention(config, is_gated=True),
            ("attn_q_norm.weight", (head_size,), GAIN),
            ("attn_k_norm.weight", (head_size,), GAIN),
        ],
    }
    norm: Tensor = ("post_attention_norm.weight", (hidden,), GAIN)
    feed_forward = qwen_experts(config) if "num_experts" in config else mlp(config)
    interval = config.get("full_attention_interval", 4)
    numbers = range(1, config["num_hidden_layers"] + 1)
    by_interval = ["linear_attention" if it % interval else "full_attention" for it in numbers]
    return ([*mixers[kind], norm, *feed_forward] for kind in config.get("layer_types", by_interval))


def qwen_experts(config: Config) -> list[Tensor]:
    hidden, shared = config["hidden_size"], config["shared_expert_intermediate_size"]
    experts, width = config["num_experts"], config["moe_intermediate_size"]
    return [
        ("ffn_gate_inp.weight", (experts, hidden), (-0.03, 0.03)),
        ("ffn_gate_exps.weight", (experts, width, hidden), None),
        ("ffn_up_exps.weight", (experts, width, hidden), None),
        ("ffn_down_exps.weight", (experts, hidden, width), None),
        ("ffn_gate_inp_shexp.weight", (hidden,), (-0.03, 0.03)),
        ("ffn_gate_shexp.weight", (shared, hidden), None),
        ("ffn_up_shexp.weight", (shared, hidden), None),
        ("ffn_down_shexp.weight", (hidden, shared), None),
    ]


# By model_type: llama.cpp's name for the family, what writes its settings, and its layers.
FAMILIES = {
    "nemotron_h": ("nemotron_h_moe", describe_nemotron, nemotron_layers),
    "qwen3_5": ("qwen35", describe_qwen, qwen_layers),
    "qwen3_5_moe": ("qwen35moe", describe_qwen, qwen_layers),
    "llama": ("llama", describe_dense, dense_layers),
    "glm4": ("glm4", describe_dense, dense_layers),
}


def tensors(config: Config, layers: Iterator[list[Tensor]]) -> Iterator[Tensor]:
    hidden = config["hidden_size"]
    for name in ("token_embd.weight", "output.weight"):
        yield name, (config["vocab_size"], hidden), None
    yield "output_norm.weight", (hidden,), GAIN
    for layer, own in enumerate(layers):
        for name, shape, values in [("attn_norm.weight", (hidden,), GAIN), *own]:
            yield f"blk.{layer}.{name}", shape, values


def noise(shape: tuple[int, ...], values: tuple[float, float] | None, random: Any) -> Any:
    if values:
        return random.uniform(*values, shape).astype(np.float32)
    blocks = np.empty((*shape[:-1], shape[-1] // 32), Q4_0_BLOCK)
    blocks["codes"] = random.integers(0, 256, blocks["codes"].shape, np.uint8)
    # Codes run from -8 to 7, so scales of random sign are what centres the weights.
    size = np.float16(1 / np.sqrt(21.5 * shape[-1]))
    blocks["scale"] = random.choice(np.array([-size, size]), blocks.shape)
    return blocks.view(np.uint8)


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("config", type=Path, help="a config.json")
    flags.add_argument("out", type=Path)
    flags.add_argument("--hollow", action="store_true", help="leave a hole for the weights")
    args = flags.parse_args()
    config, random = json.loads(args.config.read_bytes()), np.random.default_rng(0)
    if (kind := config["model_type"].removesuffix("_text")) not in FAMILIES:
        raise SystemExit(f"{kind} is not one of {', '.join(FAMILIES)}")
    config, (family, describe, layers) = config.get("text_config", config), FAMILIES[kind]
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])

    writer, data_bytes = gguf.GGUFWriter(args.out, family), 0
    describe_any(writer, config)
    describe_tokenizer(writer, config["vocab_size"])
    describe(writer, config)
    listed = list(tensors(config, layers(config)))
    for name, shape, values in listed:
        stored = gguf.GGMLQuantizationType["F32" if values else "Q4_0"]
        size = math.prod(gguf.quant_shape_to_byte_shape(shape, stored))
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, raw_dtype=stored)
        data_bytes += writer.ggml_pad(size, writer.data_alignment)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for _, shape, values in [] if args.hollow else listed:
        writer.write_tensor_data(noise(shape, values, random))
    writer.close()
    if args.hollow:
        header_bytes = writer.ggml_pad(args.out.stat().st_size, writer.data_alignment)
        os.truncate(args.out, header_bytes + data_bytes)


if __name__ == "__main__":
    main()
