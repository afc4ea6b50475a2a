"""Opens report.html in Chromium. Run it with scripts/check-browser."""

import itertools
import json
import os
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

BINARY = os.environ["SSD_BENCH"]
NAMES = ["<script>alert(1)</script>", "a|b", "../x", "W" * 60, "a long name " * 8]
FIVE_ARMS = "".join(
    f"[[arm]]\nname = {json.dumps(name)}\nbuiltin = 'chunked'\nchunk_size = {16 << index}\n"
    for index, name in enumerate(NAMES)
)
SWEEPS = {
    "one-arm": "--arms chunked --tokens 256,512,1k",
    "five-arms": "plan.toml --tokens 256,1k,2k",
    "one-length": "--tokens 700",
    "explained": "--tokens 256,512,1k --explain",
    "missing-cells": "--tokens 256,512,1k,2k,8k --budget 200MiB",
}
LABELS = """svg => [svg, ...svg.querySelectorAll("text")].map(element => {
    const {left, right, top, bottom} = element.getBoundingClientRect();
    return {left, right, top, bottom, text: element.textContent.trim()};
})"""
# The cells that hold one word of a usual length, with no hyphen, and break it over lines.
BROKEN_WORDS = """[...document.querySelectorAll("td")].filter(cell => {
    const range = document.createRange();
    range.selectNodeContents(cell);
    return /^[\\w.:]{1,40}$/.test(cell.textContent) && range.getClientRects().length > 1;
}).map(cell => cell.textContent)"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=os.environ["CHROMIUM"], args=quiet)


@pytest.fixture(scope="module", params=SWEEPS)
def report(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    (folder / "plan.toml").write_text(FIVE_ARMS)
    flags = f"{SWEEPS[request.param]} --reps 2 --engine cpu --out {request.param}".split()
    subprocess.run([BINARY, "sweep", *flags], cwd=folder, check=True, capture_output=True)
    return folder / request.param / "report.html"


def unfold(page):
    for summary in page.locator("summary").all():
        summary.click()


def overlap(a, b):
    across = min(a["right"], b["right"]) - max(a["left"], b["left"])
    down = min(a["bottom"], b["bottom"]) - max(a["top"], b["top"])
    return across > 0.5 and down > 0.5


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("width", [1280, 360])
def test_the_page_reads_on_any_screen(browser, report, width, scheme):
    page = browser.new_page(viewport={"width": width, "height": 800}, color_scheme=scheme)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(report.as_uri())
    if shots := os.environ.get("SCREENSHOTS"):
        name = f"{report.parent.name}-{width}-{scheme}.png"
        page.screenshot(path=Path(shots, name), full_page=True)

    assert requests == [report.as_uri()]
    assert page.locator("script").count() == 0
    assert "peak memory" in page.locator("p").first.inner_text()
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    paper = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (paper == "rgb(255, 255, 255)") == (scheme == "light")

    charts = page.locator("svg").all()
    assert len(charts) == len(list(report.parent.glob("*.svg"))) >= 3
    if width == 1280:
        # The table and then one large plot start on the first screen.
        table, plot = page.locator("table").first.bounding_box(), charts[0].bounding_box()
        assert table["y"] < plot["y"] < 800 <= plot["width"]
    assert page.locator("table:visible").count() == page.locator("svg:visible").count() == 1
    unfold(page)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    check_charts(charts, paper)
    assert page.evaluate(BROKEN_WORDS) == []
    page.close()


def check_charts(charts, paper):
    for chart in charts:
        assert chart.evaluate("svg => getComputedStyle(svg.querySelector('rect')).fill") == paper
        frame, *labels = chart.evaluate(LABELS)
        for label in labels:
            assert frame["left"] <= label["left"] and label["right"] <= frame["right"], label
            assert frame["top"] <= label["top"] and label["bottom"] <= frame["bottom"], label
        assert [pair for pair in itertools.combinations(labels, 2) if overlap(*pair)] == []
        legend = [it["text"] for it in labels if "[" in it["text"]]
        assert len(legend) == len(set(legend))


@pytest.mark.parametrize("width", [1280, 360])
@pytest.mark.parametrize("command", ["estimate", "explain --dry"])
def test_a_predicted_page_reads_on_any_screen(browser, tmp_path, command, width):
    flags = "--model nemotron-3-nano-30b-a3b --bits 4 --machine m4-pro-48gb --tokens 2k,4k,8k"
    subprocess.run([BINARY, *command.split(), *flags.split(), "--out", tmp_path], check=True)
    page, (path,) = (
        browser.new_page(viewport={"width": width, "height": 800}),
        tmp_path.glob("*.html"),
    )
    page.goto(path.as_uri())
    if shots := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(shots, f"{path.stem}-{width}.png"), full_page=True)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator("svg").count() >= 4
    check_charts(page.locator("svg").all(), "rgb(255, 255, 255)")
    page.close()


def test_no_line_number_is_broken(browser):
    page = browser.new_page(viewport={"width": 360, "height": 800})
    page.goto((Path(__file__).parents[2] / "results/smollm2-transformers/report.html").as_uri())
    unfold(page)
    assert page.locator("td", has_text="modeling_llama.py:").count() > 0
    assert page.evaluate(BROKEN_WORDS) == []
    page.close()
