"""Older releases of the engines, which the binary installs for itself."""

import json
import shutil

from test_outside_arms import CHECKPOINTS, run


def test_verify_shows_the_scan_bugs_of_an_old_transformers():
    flags = ["verify", "--model", "demo", "--arms"]
    answer = run(*flags, "transformers:version=5.12.1,transformers", code=1)
    assert answer["failures"]
    assert all("5.12.1" in failure for failure in answer["failures"])


def test_the_tracers_work_on_both_tested_releases():
    for engine, old in [("mlx-lm", "0.31.3"), ("transformers", "5.12.1")]:
        arms, model = f"{engine}:version={old},{engine}", CHECKPOINTS / "qwen3.5-dense-bf16"
        answer = run("estimate", "--model", model, "--arms", arms, "--tokens", 3000)
        before, after = answer["cells"]
        assert before["weights_bytes"] == after["weights_bytes"]
        assert before["kv_cache_bytes"] > 0
        assert f"{engine} {old}" in answer["methods"][0]
        assert all("checked against" in method for method in answer["methods"])


def test_fit_gives_no_flag_that_an_old_release_lacks():
    flags = ["fit", "--model", "llama-3.1-8b", "--bits", 4, "--machine", "m1-8gb", "--engines"]
    flags += ["mlx-lm:version=0.31.3:trust_remote_code=true", "--tokens"]
    assert run(*flags, 10)["choices"][0]["command"][-1] == "--trust-remote-code"
    assert "has no flag --prefill-step-size" in run(*flags, 2000, code=2)


def test_a_checkpoints_own_code_needs_consent_on_every_release(tmp_path):
    shutil.copytree(CHECKPOINTS / "llama3-bf16", tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text()) | {"model_file": "mine.py"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    code = f"open({str(tmp_path / 'ran')!r}, 'w')\nfrom mlx_lm.models.llama import Model, ModelArgs"
    (tmp_path / "mine.py").write_text(code)
    flags = ["estimate", "--model", tmp_path, "--tokens", 10, "--arms"]
    for arm in ("mlx-lm:version=0.31.3", "mlx-lm"):
        assert "trust_remote_code=true" in run(*flags, arm, code=2)
    assert not (tmp_path / "ran").exists()
    run(*flags, "mlx-lm:version=0.31.3:trust_remote_code=true")
    assert (tmp_path / "ran").exists()
