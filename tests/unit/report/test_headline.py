"""What a headline may claim, and that every form says which figures are estimates."""

import json
from dataclasses import replace

import pytest

from autotune.report import html, text
from autotune.report.headline import about_the_comparison, headline
from autotune.result import load_run, run_as_json
from autotune.schema.records import Comparison, Finding, Program
from kit import FIXTURES

TUNED = load_run(FIXTURES / "release-0.1.0" / "run-tune.json")
ESTIMATED = load_run(FIXTURES / "release-0.1.0" / "run-live.json")
TWICE = replace(TUNED, comparison=Comparison(2.0, 1.9, 2.1, 3))


def with_yours(ratio, error):
    speed = ESTIMATED.recommended.samples_per_second / ratio
    return replace(ESTIMATED, yours=replace(ESTIMATED.yours, samples_per_second=speed, error=error))


def test_a_wide_interval_counts_by_its_lower_end_for_the_program_too():
    samples = 10 * TUNED.recommended.samples_per_second
    run = replace(TUNED, comparison=Comparison(6, 2, 18, 3), program=Program(20, 12, samples, 2))
    assert "at least 1.40x for the whole program" in headline(run)


def test_what_a_program_saved_counts_its_whole_loop():
    run = with_yours(3, 0.01)
    samples = 10 * run.recommended.samples_per_second  # 30 s with the user's settings
    run = replace(run, program=Program(20, loop_seconds=14, samples=samples, tuning_seconds=3))
    assert run.saved_seconds == pytest.approx(16) and run.program_speedup == pytest.approx(1.8)


@pytest.mark.parametrize("left", [{"also_on": ("call_cache",)}, {"keep_dir": "kept"}])
def test_knobs_that_no_trial_names_are_not_offered_as_arguments(left):
    assert "DataLoader(..." not in text.plain_text(replace(ESTIMATED, **left))


@pytest.mark.parametrize(
    ("run", "claim"),
    [
        (TWICE, "2.0x faster than your loader (95% interval 1.9 to 2.1)"),
        (replace(TWICE, step="none"), "2.0x faster than your loader in loading alone"),
        (replace(TUNED, comparison=Comparison(6, 2, 18, 3)), "At least 2.0x faster"),
        (replace(TUNED, comparison=Comparison(1, 0.9, 1.1, 3)), "No difference in speed"),
        (TUNED, "no gain is stated: the comparison was not confirmed"),
        (ESTIMATED, "About 2.8x as fast as your loader in its loop (estimated)"),
        (
            replace(with_yours(3, 0.01), comparison=Comparison(2.6, 1.1, 6.8, 3)),
            "About 3.0x as fast as your loader in its loop (95% interval 1.1 to 6.8)",
        ),
        (with_yours(1.3, 0.01), "no gain is stated: the comparison rests on an estimate"),
        (with_yours(1.6, 0.5), "no gain is stated: the comparison rests on an estimate"),
        (replace(TUNED, recommended=TUNED.yours), "Keep your settings: no gain could be shown"),
        (
            replace(TUNED, recommended=TUNED.yours, findings=(Finding("not-adapted", ""),)),
            "Not tuned",
        ),
    ],
)
def test_the_headline(run, claim):
    assert claim in headline(run)


@pytest.mark.parametrize(
    ("ratio", "words"), [(0.99, "too rough"), (1.05, "too rough"), (0.6, "yours are faster")]
)
def test_an_estimate_ranks_the_two_only_beyond_its_error(ratio, words):
    assert words in about_the_comparison(with_yours(ratio, 0.15))


def test_a_speed_on_a_busy_machine_does_not_lose_to_an_estimate():
    run = replace(with_yours(0.6, 0.15), findings=(Finding("busy-machine", ""),))
    assert "for free cores" in about_the_comparison(run)


def test_a_gain_in_a_small_part_of_a_program_is_called_small():
    samples = 2 * TWICE.recommended.samples_per_second
    run = replace(TWICE, step="live", program=Program(25.0, 2.0, samples, 0.5))
    report = " ".join(text.plain_text(run).split())
    assert "in its loop" in report and "about 1.06x for the whole program" in report
    assert "was 8% of it" in report and "cost about 500 ms" in report


def test_every_form_marks_an_estimate():
    for form in (text.plain_text, text.markdown, html.fragment):
        assert "~131" in form(ESTIMATED) and "marks an estimate" in " ".join(
            form(ESTIMATED).split()
        )
        assert "~362" not in form(ESTIMATED)
    for form in (text.json_report, run_as_json):
        basis = json.loads(form(ESTIMATED))["basis"]
        assert (basis["samples_per_second"], basis["speedup"]) == ("measured", "estimated")
        assert json.loads(form(replace(TUNED, yours=None)))["basis"]["speedup"] == "absent"


def test_passes_that_overlap_give_no_share_of_the_program():
    run = replace(with_yours(3, 0.01), program=Program(20, 45, 1000, 3))
    assert run.program_speedup is None and "% of it" not in text.plain_text(run)
