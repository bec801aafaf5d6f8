"""Two runs side by side, in the forms of the report."""

import json
from collections.abc import Callable
from dataclasses import asdict

from autotune.comparison.changes import Change
from autotune.comparison.difference import Difference, Stage
from autotune.report.summary import Summary
from autotune.schema.records import Basis, Finding
from autotune.schema.units import format_bytes, format_rate, format_seconds
from autotune.schema.wording import describe_settings, printable

NAME_WIDTH = 24
SLIGHT = 0.01  # of the loading: a stage below this in both runs is not listed
_ROWS: dict[str, tuple[str, Callable[[float], str]]] = {
    "speed": ("samples/s", format_rate),
    "speed_as_written": ("samples/s as written", format_rate),
    "memory": ("memory", lambda count: f"~{format_bytes(count)}"),
    "step": ("step", format_seconds),
    "loading": ("loading", format_seconds),
}
_SUBJECTS = {
    "speed": "the speed",
    "speed_as_written": "the speed with the script's own settings",
    "memory": "the estimated memory",
    "step": "the step's time",
    "loading": "the time to load a sample",
}


def summarise_difference(difference: Difference) -> Summary:
    rows = [
        _row(difference, name, *form) for name, form in _ROWS.items() if name in difference.changes
    ]
    rows += [_stage_row(stage) for stage in notable_stages(difference)]
    return Summary(
        headline=printable(_headline(difference)),
        header=["", "old", "new", "change", "noise", ""],
        rows=rows,
        paragraphs=[_about_settings(difference)],
        code=[],
        findings=[Finding(one.code, printable(one.message)) for one in difference.cautions],
        footer="Times are for one sample, in one process. A change counts beyond both the noise"
        f" and the tolerance of {100 * difference.tolerance:g}%. ~ marks an estimate; other figures"
        " are measured.",
    )


def notable_stages(difference: Difference) -> list[Stage]:
    loading = difference.changes.get("loading")
    return [
        stage
        for stage in difference.stages
        if loading and max(stage.old / loading.old, stage.new / loading.new) >= SLIGHT
    ]


def _row(difference: Difference, name: str, label: str, form: Callable[[float], str]) -> list[str]:
    change = difference.changes[name]
    values = [form(change.old), form(change.new)]
    for side, run in enumerate((difference.old, difference.new)):
        if name.startswith("speed") and _basis(run.basis, name) == "estimated":
            values[side] = f"~{values[side]}"
    noise = f"{change.noise:.2f}x" if change.noise < 10 else ">10x"
    return [f"  {label}", *values, _percent(change.old, change.new), noise, change.outcome]


def _basis(basis: dict[str, Basis], name: str) -> Basis:
    return basis["samples_per_second" if name == "speed" else "yours"]


def _stage_row(stage: Stage) -> list[str]:
    name = printable(stage.name).replace("\n", " ")[:NAME_WIDTH]
    times = [
        f"~{format_seconds(seconds)}" if seconds else "-" for seconds in (stage.old, stage.new)
    ]
    return [f"  - {name}", *times, _percent(stage.old, stage.new), "", ""]


def _percent(old: float, new: float) -> str:
    if not (old and new):
        return "-"
    return f"{new / old - 1:+.0%}" if new < 10 * old else f"{new / old:,.0f}x"


def _headline(difference: Difference) -> str:
    changes = difference.changes
    worse = difference.regressions
    named = worse or [name for name, change in changes.items() if change.outcome == "better"]
    moves = ", ".join(f"{_SUBJECTS[name]} {_moved(changes[name])}" for name in named)
    text = f"{'Regression' if worse else 'No regression'}: "
    text += moves or "nothing changed beyond the noise and the tolerance"
    if stage := difference.changed_stage:
        old, new = (
            format_seconds(seconds) if seconds else "none" for seconds in (stage.old, stage.new)
        )
        text += f". The stage that changed most: {stage.name}, from {old} to {new}"
    return text


def _moved(change: Change) -> str:
    ratio = change.ratio
    if ratio >= 2:
        return f"rose {ratio:.1f}-fold"
    return f"{'rose' if ratio > 1 else 'fell'} by {abs(ratio - 1):.0%}"


def _about_settings(difference: Difference) -> str:
    old, new = (
        describe_settings(run.recommended.settings) for run in (difference.old, difference.new)
    )
    if old == new:
        return f"Both runs chose {old}."
    return (
        f"The old run chose {old}; the new one {new}. Each speed is with the run's own choice, and"
        " both memory figures are with the old workers."
    )


def difference_as_json(difference: Difference) -> str:
    stage = difference.changed_stage
    runs = {"old": difference.old, "new": difference.new}
    body = {
        "regression": bool(difference.regressions),
        "regressions": difference.regressions,
        "changed_stage": stage and stage.name,
        "tolerance": difference.tolerance,
        "changes": {
            name: {**asdict(change), "ratio": change.ratio}
            for name, change in difference.changes.items()
        },
        "stages": [asdict(one) for one in difference.stages],
        "settings": {name: asdict(run.recommended.settings) for name, run in runs.items()},
        "basis": {name: run.basis for name, run in runs.items()},
        "findings": [asdict(one) for one in difference.cautions],
    }
    return json.dumps(body, indent=2)
