"""`fit` on weightless GGUFs of published shapes, beside what people have run."""

import json
import math
import os
import shutil

import gguf
import numpy as np
import pytest
import synth_gguf
from test_llama_cpp import SMOLLM2, write_gguf
from test_outside_arms import run
from test_sizes import preset


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    path = tmp_path_factory.mktemp("experts") / "hollow.gguf"
    return write_gguf(preset("qwen3.5-35b-a3b"), path, "--hollow")


def write_hollow(path, family, config, describe, layers, type_of):
    """`type_of` takes the name of a quantized tensor, and gives its type."""
    writer, data_bytes = gguf.GGUFWriter(path, family), 0
    synth_gguf.describe_any(writer, config)
    synth_gguf.describe_tokenizer(writer, config["vocab_size"])
    describe(writer, config)
    for name, shape, values in synth_gguf.tensors(config, layers):
        stored = gguf.GGMLQuantizationType["F32" if values else type_of(name)]
        size = math.prod(gguf.quant_shape_to_byte_shape(shape, stored))
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, raw_dtype=stored)
        data_bytes += writer.ggml_pad(size, 32)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, writer.ggml_pad(path.stat().st_size, 32) + data_bytes)
    return path


def test_experts_leave_the_gpu_before_whole_layers_do(experts):
    flags = ["--model", experts, "--machine", "rtx-3060"]
    command = run("fit", *flags, "--tokens", "32k")["choices"][0]["command"]
    assert command[command.index("-ngl") + 1] == "all"
    layers = int(command[command.index("--n-cpu-moe") + 1])
    arms = f"llama.cpp:cpu_moe={layers},llama.cpp:cpu_moe={layers - 1}"
    cells = run("estimate", *flags, "--tokens", 34_000, "--arms", arms)["cells"]
    assert [cell["fits"] for cell in cells] == [True, False]


def test_on_a_mac_experts_on_the_cpu_count_against_ram_and_not_the_working_set(experts):
    def limits(machine):
        flags = ["--machine", machine, "--arms", "llama.cpp,llama.cpp:cpu_moe=30", "--tokens", 100]
        return [cell["limit"] for cell in run("estimate", "--model", experts, *flags)["cells"]]

    assert limits("m4-24gb") == ["memory", None]
    assert limits("m4-16gb") == ["memory", "host_memory"]


def test_a_setup_that_ran_on_a_card_fits_it(experts):
    """ggml-org/llama.cpp issue 23527."""
    arm = "llama.cpp:step=4096:kv=q8_0:cpu_moe=all"
    flags = ["--model", experts, "--machine", "rtx-3080", "--arms", arm, "--tokens", 149_990]
    cell = run("estimate", *flags)["cells"][0]
    assert (cell["fits"], cell["compute_bytes"] >> 20) == (True, 3976)


def test_a_dense_model_that_nearly_filled_a_card_fits_it(tmp_path):
    """sudoingX/qwen38-mtp ran a 27B of 9.01 GB on an RTX 3080, in 9,156 MiB."""

    def type_of(name):
        ends = {"token_embd.weight": "Q2_K", "output.weight": "Q3_K"}
        return ends.get(name) or ("IQ3_XXS" if int(name.split(".")[1]) < 36 else "IQ2_XXS")

    config = preset("qwen3.5-27b")["text_config"]
    parts = config, synth_gguf.describe_qwen, synth_gguf.qwen_layers(config), type_of
    model = write_hollow(tmp_path / "27b.gguf", "qwen35", *parts)
    flags = ["--model", model, "--machine", "rtx-3080", "--arms", "llama.cpp:kv=q8_0"]
    fitting, longer = run("estimate", *flags, "--tokens", "16376,24000")["cells"]
    assert fitting["predicted_bytes"] >> 20 == pytest.approx(9391, abs=40)
    assert [(it["fits"], it["tight"]) for it in (fitting, longer)] == [(True, False), (False, True)]


def test_gpt_oss_fits_a_small_mac_with_experts_on_the_cpu(tmp_path):
    """ml-explore/mlx-lm issue 644 ran it with `--n-cpu-moe 12`."""
    config = preset("gpt-oss-20b")
    width, experts, plain = config["hidden_size"], config["num_local_experts"], synth_gguf.GAIN

    def describe(writer, config):
        synth_gguf.describe_dense(writer, config)
        writer.add_expert_count(experts)
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(width)
        writer.add_sliding_window(config["sliding_window"])

    layer = [*synth_gguf.attention(config), ("ffn_gate_inp.weight", (experts, width), plain)]
    layer += [
        (f"ffn_{it}_exps.weight", (experts, width, width), None) for it in ("gate", "up", "down")
    ]
    layer += [(name.replace("weight", "bias"), shape[:-1], plain) for name, shape, _ in layer]
    layer += [("attn_sinks.weight", (config["num_attention_heads"],), plain)]
    layer += [("post_attention_norm.weight", (width,), plain)]
    layers = [layer] * config["num_hidden_layers"]
    parts = config, describe, layers, lambda name: "MXFP4" if "_exps" in name else "Q8_0"
    model = write_hollow(tmp_path / "oss.gguf", "gpt-oss", *parts)
    flags = ["--model", model, "--machine", "m4-16gb", "--tokens", 32_760]
    cells = run("estimate", *flags, "--arms", "llama.cpp,llama.cpp:cpu_moe=12")["cells"]
    assert [cell["fits"] for cell in cells] == [False, True]
    choice = run("fit", *flags)["choices"][0]
    assert choice["lossless"]
    assert "--n-cpu-moe" in choice["command"]


def test_an_architecture_that_the_build_lacks_is_named_every_time(tmp_path):
    with SMOLLM2.open("rb") as model:
        start = model.read(4096)
    shutil.copy(SMOLLM2, tmp_path / "odd.gguf")
    with (tmp_path / "odd.gguf").open("r+b") as model:
        model.write(start.replace(b"llama", b"zebra"))
    for _ in range(10):
        assert "architecture: 'zebra'" in run("estimate", "--model", tmp_path / "odd.gguf", code=2)


def test_a_server_arm_gets_prompts_that_the_ggufs_tokenizer_has_cut(tmp_path):
    server = ["llama-server", "-m", "{model}", "--port", "{port}", "-c", "512"]
    plan = f"model = '{SMOLLM2}'\n[[arm]]\nname = 'own'\nserver = {json.dumps(server)}"
    (tmp_path / "plan.toml").write_text(plan)
    summary = run("sweep", "plan.toml", "--tokens", 100, "--reps", 1, "--out", "out", cwd=tmp_path)
    assert summary["cells"][0]["counted_tokens"] == pytest.approx(100, abs=1)
