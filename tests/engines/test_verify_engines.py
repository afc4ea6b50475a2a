"""`verify` on whole engines: the faults that they have today, and some that are planted."""

import json
import re
import runpy
import subprocess
import sys

import pytest
from test_llama_cpp import REPOSITORY, SMOLLM2
from test_outside_arms import CHECKPOINTS, run, synth

CONFORMANCE = runpy.run_path(REPOSITORY / "scripts/conformance.py")
FAMILIES = {
    it["model_type"]: it for it in json.loads((REPOSITORY / "assets/verify.json").read_text())
}


def checks_of(answer):
    return [check for section in answer["sections"] for check in section["checks"]]


def faults(answer):
    return {(it["family"], it["diagnosis"]) for it in checks_of(answer) if it["result"] == "wrong"}


def model_of(folder, family, **changes):
    (folder / "config.json").write_text(json.dumps(FAMILIES[family] | changes))
    return synth(folder / "config.json", folder / "model")


@pytest.mark.parametrize("arm", ["mlx-lm", "transformers", "llama.cpp"])
def test_the_faults_are_those_whose_causes_are_confirmed_and_the_page_reproduces_one(arm, tmp_path):
    answer = run("verify", "--arms", arm, "--out", tmp_path, code=1)
    causes = [it for it in CONFORMANCE["CAUSES"] if it.arm == arm]
    assert faults(answer) == {(family, it.mistake) for it in causes for family in it.families}
    assert {it["subject"] for it in checks_of(answer)} == {arm}
    not_run = {it["family"] for it in checks_of(answer)} - {
        it["family"] for it in checks_of(answer) if it["output_error"]
    }
    assert not_run == ({"bamba"} if arm == "mlx-lm" else set())

    commands = re.findall(r"```sh\n(.*?)```", (tmp_path / "verify.md").read_text(), re.DOTALL)[1]
    commands = commands.replace("\nssd-bench ", '\n"$SSD_BENCH" ')
    done = subprocess.run(
        commands, shell=True, cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert (done.returncode, causes[0].mistake in done.stdout) == (1, True), done.stderr


def test_nemotron_passes_in_a_batch_once_it_is_given_its_lengths(tmp_path, monkeypatch):
    flags = ["verify", "--arms", "mlx-lm:chunk=32", "--model", CHECKPOINTS / "nemotron-moe-bf16"]
    wrong = [it for it in checks_of(run(*flags, code=1)) if it["result"] == "wrong"]
    assert {it["kind"] for it in wrong} == {"in a batch"}
    monkeypatch.setenv("PYTHONPATH", CONFORMANCE["patched"]("mlx-lm", tmp_path)["PYTHONPATH"])
    run(*flags)

    scan = tmp_path / "mlx_lm/models/ssm.py"
    scan.write_text(scan.read_text().replace("time_step_limit[1])", "None)"))
    weights = {"weights": "wide-dt"}
    model = model_of(
        tmp_path, "nemotron_h", time_step_limit=[0.02, 0.08], ssd_bench_synthetic=weights
    )
    assert faults(run(*flags[:-1], model, code=1)) == {("nemotron_h", "no-upper-limit")}


@pytest.mark.parametrize(
    ("statement", "verdict"), [("raise ValueError('no')", "pass"), ("{}[0]", "not_settled")]
)
def test_a_refusal_is_no_failure_and_an_error_is_no_pass(tmp_path, monkeypatch, statement, verdict):
    monkeypatch.setenv("PYTHONPATH", CONFORMANCE["patched"]("mlx-lm", tmp_path)["PYTHONPATH"])
    scan, shape = tmp_path / "mlx_lm/models/ssm.py", "    b, l, h, dh = x.shape\n"
    scan.write_text(scan.read_text().replace(shape, f"{shape}    if b > 1:\n        {statement}\n"))
    flags = ["--arms", "mlx-lm:chunk=16", "--model", CHECKPOINTS / "nemotron-moe-bf16"]
    answer = run("verify", *flags, code=int(verdict != "pass"))
    in_a_batch = {it["result"] for it in checks_of(answer) if it["kind"] == "in a batch"}
    assert (answer["verdict"], in_a_batch) == (verdict, {"cannot_run"})


def test_an_entry_point_that_we_cannot_call_is_no_pass(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", CONFORMANCE["patched"]("mlx-lm", tmp_path)["PYTHONPATH"])
    source = tmp_path / "mlx_lm/generate.py"
    source.write_text(source.read_text().replace("next_generated", "renamed"))
    flags = ["--arms", "mlx-lm:chunk=16", "--model", CHECKPOINTS / "nemotron-moe-bf16"]
    assert run("verify", *flags, code=1)["verdict"] == "not_settled"


@pytest.mark.parametrize(("status", "unsettled"), [(501, 0), (500, 1)])
def test_a_servers_internal_error_is_told_from_a_refusal(tmp_path, status, unsettled):
    server = tmp_path / "llama-server"
    server.write_text(f"""#!{sys.executable}
import http.server, sys
class Handler(http.server.BaseHTTPRequestHandler):
    def reply(self, status):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(status)
        self.end_headers()
        self.wfile.write(b'{{"error": {{"message": "no"}}}}')
    def do_GET(self): self.reply(200)
    def do_POST(self): self.reply({status})
print("version: 9222")
if "--port" in sys.argv:
    port = int(sys.argv[sys.argv.index("--port") + 1])
    http.server.HTTPServer(("127.0.0.1", port), Handler).serve_forever()
""")
    server.chmod(0o755)
    model = model_of(tmp_path, "mamba2", ssd_bench_synthetic={"weights": "wide-dt"})
    answer = run("verify", "--arms", f"llama.cpp:bin={tmp_path}", "--model", model, code=1)
    assert {it["result"] for it in checks_of(answer)} == {"cannot_run"}
    assert len(answer["unsettled"]) == unsettled


def test_a_commands_overflow_shows_on_a_gentle_synthetic_model(tmp_path):
    """It is transformers, with exp(a - b) computed as exp(a) * exp(-b)."""
    script = tmp_path / "engine.py"
    script.write_text(f"""
import inspect, sys
from transformers.models.qwen3_next import modeling_qwen3_next as it
start = "def torch_chunk_gated_delta_rule"
source = start + inspect.getsource(it).split(start)[1].split("\\n@")[0]
factored = "(cum_decay.exp().unsqueeze(4) * (-cum_decay).exp().unsqueeze(3)).log()"
exec(source.replace("cum_decay.unsqueeze(4) - cum_decay.unsqueeze(3)", factored), vars(it))
sys.path.insert(0, {str(REPOSITORY / "harness")!r})
import transformers_arm
""")
    command = [
        sys.executable,
        "-B",
        str(script),
        "--model",
        "{model}",
        "--token-ids",
        "{token_ids}",
    ]
    (tmp_path / "plan.toml").write_text(
        f"model = 'model'\n[[arm]]\nname = 'a'\ncommand = {json.dumps(command)}"
    )
    model_of(tmp_path, "qwen3_next")
    wrong = [
        it
        for it in checks_of(run("verify", tmp_path / "plan.toml", code=1))
        if it["result"] == "wrong"
    ]
    assert "fast decay, long, empty state" in {it["case"] for it in wrong}
    assert not [it for it in wrong if it["case"].startswith("ordinary")]


def test_a_model_that_we_do_not_know_is_only_compared_with_itself():
    section = run("verify", "--model", SMOLLM2)["sections"][1]
    assert "only compared with itself" in section["notes"][0]
    assert {it["result"] for it in section["checks"]} == {"right"}
