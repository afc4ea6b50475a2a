"""`fit` on weightless GGUFs of published shapes, beside what people have run."""

import json
import shutil

import pytest
from test_llama_cpp import SMOLLM2, write_gguf
from test_outside_arms import run
from test_sizes import preset


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    path = tmp_path_factory.mktemp("experts") / "hollow.gguf"
    return write_gguf(preset("qwen3.5-35b-a3b"), path, "--hollow")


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
