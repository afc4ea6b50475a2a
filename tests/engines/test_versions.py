"""Older releases of the engines, which the binary installs for itself."""

from test_outside_arms import CHECKPOINTS, run


def test_verify_shows_the_scan_bugs_of_an_old_transformers():
    answer = run("verify", "--arms", "transformers:version=5.12.1", code=1)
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
