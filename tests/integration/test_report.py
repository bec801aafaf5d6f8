"""The report in a terminal and in a browser."""

import shutil

import pytest
from test_forms import KINDS, hostile, saved

from autotune.report import html
from kit import FIXTURES, cli


def test_colour_can_be_turned_off():
    report = ("report", FIXTURES / "run-v1-step.json")
    assert "\x1b[" in cli(*report, FORCE_COLOR="1", TERM="xterm").stdout
    assert "\x1b[" not in cli(*report, FORCE_COLOR="1", NO_COLOR="1").stdout


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_html_report_in_a_browser_with_no_network(tmp_path):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, events = browser.new_page(offline=True), []
        page.on("request", lambda r: r.url.startswith("file:") or events.append(r.url))
        page.on("console", lambda message: events.append(message.text))
        for run in (*map(saved, KINDS), hostile()):
            (tmp_path / "report.html").write_text(html.page(run), encoding="utf-8")
            page.goto((tmp_path / "report.html").as_uri())
            assert page.locator("svg:visible").count() == 4 and not page.locator("img").count()
            assert page.locator(".trials tr").count() == len(run.trials) + 1
            assert page.locator(".failed").count() == sum(t.state != "ok" for t in run.trials)
            inks = set()
            for scheme in ("light", "dark"):
                page.emulate_media(color_scheme=scheme)
                inks.add(page.evaluate("getComputedStyle(document.querySelector('svg text')).fill"))
            assert len(inks) == 2
        assert not events
