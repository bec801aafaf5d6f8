"""Every form of the report, from saved runs."""

from dataclasses import replace

import pytest

from autotune.diagnosis import advice
from autotune.report import summary, text
from autotune.result import Result, load_run
from autotune.schema.records import Finding, Part
from kit import FIXTURES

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


@pytest.mark.parametrize(
    ("batches", "step", "is_told"), [(8, 1, True), (8, 0.5, False), (800, 1, False)]
)
def test_a_short_pass_is_bound_by_its_first_batch(batches, step, is_told):
    run = saved("latency")
    trial = next(t for t in run.trials if t.timing and t.settings == run.recommended.settings)
    timing = replace(trial.timing, period=1, step=step, startup_seconds=1, reads=((0, 5),))
    epoch = 6 + batches
    best = replace(
        run.recommended, samples_per_second=100 / epoch, waiting=1 - batches * step / epoch
    )
    workload, trials = replace(run.workload, samples=100), (replace(trial, timing=timing),)
    report = text.plain_text(replace(run, recommended=best, workload=workload, trials=trials))
    assert ("bound by the first batch" in report) == is_told != ("bound by storage" in report)


def test_user_text_stays_text_in_markdown_and_notebooks():
    assert "\\<img" in text.markdown(hostile()) and "\\*a\\*" in text.markdown(hostile())
    assert "<img" not in Result(hostile(), None)._repr_html_()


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
    finding = next(advice.on_batch_size(run, is_launched=False))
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
