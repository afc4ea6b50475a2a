"""A Python arm that is a revision imports that revision's code, and the plan's own helpers."""

import json
import subprocess
import sys

import pytest
from test_outside_arms import MIB, run


@pytest.fixture
def repository(tmp_path):
    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run([*git, "init", "--quiet"], check=True)
    (tmp_path / "engine").mkdir()
    (tmp_path / "engine/__main__.py").write_text("")
    for mib in (50, 200):
        (tmp_path / "engine/__init__.py").write_text(f"held = b'x' * ({mib} << 20)")
        subprocess.run([*git, "add", "."], check=True)
        subprocess.run([*git, "commit", "--quiet", "--message", "change"], check=True)
    (tmp_path / "bench.py").write_text("import helper, engine")
    (tmp_path / "helper.py").write_text("")
    return tmp_path


def sweep(repository, command, code=0):
    plan = f"[[arm]]\nname = 'a'\ncommand = {json.dumps(command)}\nenv.PYTHONPATH = '{{checkout}}'"
    (repository / "plan.toml").write_text(plan)
    flags = ["--rev", "HEAD~1", "--tokens", 1, "--reps", 1]
    return run("sweep", "plan.toml", *flags, cwd=repository, code=code)


@pytest.mark.parametrize("arguments", ["-B -m engine", "bench.py", "-c 'import engine'"])
def test_the_working_tree_does_not_shadow_the_revision(repository, arguments):
    cell = sweep(repository, ["sh", "-c", f"{sys.executable} {arguments}"])["cells"][0]
    assert 50 < cell["process_peak_bytes"]["median"] / MIB < 80


@pytest.mark.parametrize("flag", ["-BS", "-I"])
def test_a_flag_under_which_it_would_is_refused(repository, flag):
    assert "drop that flag" in sweep(repository, [sys.executable, flag, "-m", "engine"], code=2)
