"""Runs the README's examples and checks their figures, but for those that run a hub model."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
NUMBER = r"\d[\d,]*(?:\.\d+)?"
# A dry run's figures are exact but for the interpreter's own memory. A sweep's are measured.
TOLERANCES = {"estimate": 0.005, "compare": 0.2}


def parts(line):
    """Its words with # for each number, and its numbers."""
    line = " ".join(line.removesuffix("…").split())
    return re.sub(NUMBER, "#", line), [
        float(it.replace(",", "")) for it in re.findall(NUMBER, line)
    ]


def test_each_example_prints_what_the_readme_shows(tmp_path):
    (tmp_path / "results").symlink_to(REPOSITORY / "results")
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    readme = (REPOSITORY / "README.md").read_text()
    examples = re.findall(r"^\$ ssd-bench (.*)\n((?:[^$`].*\n|\n)*)", readme, re.MULTILINE)
    examples = [(line, shown) for line, shown in examples if "HuggingFaceTB/" not in line]
    assert len(examples) >= 4
    for line, shown in examples:
        words = [os.environ["SSD_BENCH"], *shlex.split(line)]
        done = subprocess.run(
            words, cwd=tmp_path, env=env, capture_output=True, text=True, check=False
        )
        assert done.returncode == (": fail." in shown), (line, done.stdout, done.stderr)
        printed = [parts(it) for it in done.stdout.splitlines()]
        for start, numbers in (parts(it) for it in shown.splitlines() if re.search(r"\w", it)):
            expected = pytest.approx(numbers, rel=TOLERANCES.get(words[1], 0))
            alike = [found[: len(numbers)] for text, found in printed if text.startswith(start)]
            assert expected in alike, (line, start, numbers, done.stdout)
