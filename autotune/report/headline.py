"""The report's first lines: what may be claimed, and on what."""

import math

from autotune.schema.records import Comparison, Run
from autotune.schema.units import format_rate, format_seconds, plural

OTHERS = 0.1  # of a loop's time, from which its wait for other loaders matters
VAGUE = 0.15  # the standard error beyond which an unconfirmed ratio is not worth giving


def headline(run: Run) -> str:
    best, yours = run.recommended, run.yours
    speed = f"{format_rate(best.samples_per_second)} samples/s"
    if any(finding.code == "not-adapted" for finding in run.findings):
        done = "Workers not tuned" if run.also_on else "Not tuned"
        return f"{done}: the loop waits for this loader {best.waiting:.0%} of the time"
    if run.settings != best.settings:
        rank = next(one.rank for one in run.ranks if one.settings == run.settings)
        workers = plural(run.settings.num_workers, "worker")
        return (
            f"Rank {rank} needs {workers}, so the config gives those to all; the table is rank 0's"
        )
    if yours is None:
        text = f"{speed}{_work(run)} (no figure for your settings)"
    elif yours.settings == best.settings:
        text = f"Keep your settings: no gain{_work(run)} could be shown"
    elif gain := run.clear_gain:
        basis = "unconfirmed" if run.basis["speedup"] == "measured" else "estimated"
        basis = _interval(run.comparison) if run.comparison else basis
        text = f"About {_times(gain)}x as fast as your loader{_work(run)} ({basis})"
    elif run.basis["speedup"] != "measured":
        text = f"{speed}{_work(run)} (no gain is stated: the comparison rests on an estimate)"
    elif not run.comparison:
        text = f"{speed}{_work(run)} (no gain is stated: the comparison was not confirmed)"
    else:
        text = _gain(run)
    if run.program and (whole := run.program_speedup):
        times = f"{_hedge(run)} {_times(whole)}x"
        return f"{text}; {times} for the whole program, tuning included (estimated)"
    if run.verdict and run.verdict.ceiling:
        text += f", ~{best.samples_per_second / run.verdict.ceiling:.0%} of what the step allows"
    return text


def _hedge(run: Run) -> str:
    return (
        "at least" if run.comparison and run.comparison.is_wide and not run.clear_gain else "about"
    )


def _gain(run: Run) -> str:
    assert run.comparison
    ratio, low, high = run.comparison.ratio, run.comparison.low, run.comparison.high
    if low > 1 and run.comparison.is_wide:
        claim = f"At least {_times(low)}x faster than"
    elif low > 1:
        claim = f"{_times(ratio)}x faster than"
    elif high < 1:
        claim = f"{_times(ratio)}x the speed of"
    else:
        claim = "No difference in speed could be shown from"
    return f"{claim} your loader{_work(run)} ({_interval(run.comparison)})"


def _interval(shown: Comparison) -> str:
    digits = 2 if shown.ratio < 1.5 else 1
    return f"95% interval {shown.low:.{digits}f} to {shown.high:.{digits}f}"


def _work(run: Run) -> str:
    """What was timed, where that is less than the whole job."""
    works = {
        "none": " in loading alone",
        "step_time": " with a wait of step_time for the step",
        "live": " in its loop",
    }
    found, is_cached = run.workload.shortcuts, run.recommended.settings.caches
    later = " from the second epoch on" if is_cached and found and not found.is_filling else ""
    return works.get(run.step, "") + later


def _times(ratio: float) -> str:
    return f"{ratio:.2f}" if ratio < 1.5 else f"{ratio:.1f}"


def about_the_comparison(run: Run) -> str:
    """What the figures suggest, where the headline may not state it."""
    best, yours = run.recommended, run.yours
    if yours is None or run.comparison or run.clear_gain:
        return ""
    if yours.settings == best.settings:
        ratio = max((other.samples_per_second for other in run.others), default=0.0)
        ratio /= yours.samples_per_second
        if ratio < 1.05:
            return ""
        return f"Other settings measured {_times(ratio)}x the speed of yours, unconfirmed."
    ratio = best.samples_per_second / yours.samples_per_second
    if run.basis["speedup"] != "measured":
        if (timing := run.timing(best.settings)) and timing.other_loaders > OTHERS * timing.period:
            return "That estimate leaves out what the other loaders in this loop have gained."
        is_crowded = run.verdict and run.verdict.bound == "cores" and best.settings.num_workers
        if run.step == "live" and is_crowded and not yours.settings.num_workers:
            return "The workers share the cores with the step, so the estimate of yours is rough."
        if run.step == "live" and abs(math.log(ratio)) < math.hypot(best.error, yours.error):
            return "That estimate is too rough to tell these settings from yours."
        if run.step == "live" and ratio < 1:
            if any(finding.code == "busy-machine" for finding in run.findings):
                return "That estimate is for free cores, which these settings did not have."
            return "By that estimate yours are faster. Time both before you rely on these."
        return f"By that estimate, these settings are {_times(ratio)}x as fast as yours."
    if math.hypot(best.error, yours.error) > VAGUE:
        return "The runs varied too much to say how these settings compare with yours."
    runs = plural(min(best.runs, yours.runs), "run")
    return f"In {runs} of each, these settings were {_times(ratio)}x as fast as yours."


def about_the_program(run: Run) -> str:
    if not (program := run.program) or not program.seconds:
        return ""
    text = f"The program ran for {format_seconds(program.seconds)}."
    if program.loop_seconds and not program.has_overlaps:
        text += (
            f" The loop over this loader was {program.loop_seconds / program.seconds:.0%} of it."
        )
    text += f" Tuning it cost about {format_seconds(program.tuning_seconds)}"
    if (saved := run.saved_seconds or 0.0) > 0:
        return f"{text}, and even so saved {_hedge(run)} {format_seconds(saved)}."
    return f"{text}."
