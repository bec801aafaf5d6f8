"""Every form of the report, from saved runs."""

import shutil
from dataclasses import replace

import pytest

from autotune.records import Finding, Part
from autotune.report import advice, html, summary, text
from autotune.result import Result, load_run
from kit import FIXTURES, cli

KINDS = ("latency", "step", "failed")
HOSTILE = "<img src=x onerror=alert(1)> \x1b[2J[bold]$\\frac{ | *a*"


def saved(kind):
    return load_run(FIXTURES / f"run-v1-{kind}.json")


def hostile():
    findings = (Finding("trial-failed", f"{HOSTILE}\n{HOSTILE * 4}"),)
    return replace(saved("failed"), findings=findings, breakdown=(Part(HOSTILE, "transform", 1.0),))


@pytest.mark.parametrize("run", [*map(saved, KINDS), hostile()])
def test_the_terminal_report_is_plain_and_80_columns_wide(run):
    report = text.plain_text(run)
    assert max(map(len, report.splitlines())) <= 80 and "\x1b" not in report
    assert f"num_workers={run.recommended.settings.num_workers}" in report


def test_the_verdict_is_told():
    assert "bound by storage latency" in text.plain_text(saved("latency"))
    assert "bound by the step (yours was bound by the cores)" in " ".join(
        text.plain_text(saved("step")).split()
    )


def test_colour_can_be_turned_off():
    report = ("report", FIXTURES / "run-v1-step.json")
    assert "\x1b[" in cli(*report, FORCE_COLOR="1", TERM="xterm").stdout
    assert "\x1b[" not in cli(*report, FORCE_COLOR="1", NO_COLOR="1").stdout


def test_user_text_stays_text_in_markdown_and_notebooks():
    assert "\\<img" in text.markdown(hostile()) and "\\*a\\*" in text.markdown(hostile())
    assert "<img" not in Result(hostile(), None)._repr_html_()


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


@pytest.mark.parametrize(("quoted", "speed"), [(True, 550), (False, 500)])
def test_batch_sizes_are_not_compared_by_a_lucky_trial(quoted, speed):
    run = saved("step")
    trial = next(t for t in run.trials if t.timing and t.settings == run.recommended.settings)
    trials = [
        replace(trial, timing=replace(trial.timing, samples_per_second=s)) for s in (400, 600)
    ]
    smaller = trial.settings.change(batch_size=run.given.batch_size // 2)
    run = replace(
        run,
        yours=None,
        trials=(*trials, replace(trial, settings=smaller)),
        others=(replace(run.recommended, samples_per_second=550),) if quoted else (),
        recommended=replace(run.recommended, settings=smaller),
    )
    finding = next(advice.on_batch_size(run))
    assert finding.code == "large-batch" and f"reached {speed} samples/s" in finding.message


@pytest.mark.parametrize(
    ("speed", "error", "label"),
    [
        (90, 0.01, "slower"),
        (110, 0.01, "faster"),
        (98, 0.01, "as fast"),
        (90, 0.08, "unclear"),
        (110, 0.08, "unclear"),
    ],
)
def test_a_finalist_is_called_as_fast_only_if_it_measured_so(speed, error, label):
    run = saved("step")
    best = replace(run.recommended, samples_per_second=100, error=error)
    run = replace(run, recommended=best, others=(replace(best, samples_per_second=speed),))
    assert summary.summarise(run).rows[-1][0].strip() == label
