"""The report's plots, as inline SVG whose ink follows the page's colour scheme."""

import io
import re
import warnings
from collections.abc import Callable
from typing import TypeVar

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from autotune.schema.records import Run, Trial
from autotune.schema.units import MIB, format_seconds
from autotune.schema.wording import printable

Drawn = TypeVar("Drawn")
INK, MUTED, BLUE, GREEN, RED = "#010203", "#8b949e", "#3987e5", "#1aa36b", "#e5534b"
_STYLE: dict = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": MUTED,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), INK),
}


def plots(run: Run) -> dict[str, str]:
    """By title."""
    drawings = {
        "Speed against workers": _workers,
        "Speed against memory": _memory,
        "Where a batch's time goes": _breakdown,
        "All trials": _trials,
    }
    if not run.breakdown:
        del drawings["Where a batch's time goes"]
    return {title: as_svg(draw, run) for title, draw in drawings.items()}


def as_svg(draw: Callable[[Axes, Drawn], None], drawn: Drawn) -> str:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser's fonts draw the text
        figure = Figure(figsize=(5.2, 3.1), layout="constrained")
        draw(figure.subplots(), drawn)
        if figure.axes[0].get_legend_handles_labels()[0]:
            figure.legend(loc="outside upper center", ncols=4, handletextpad=0.4, columnspacing=1.2)
        file = io.StringIO()
        blank = dict.fromkeys(("Date", "Creator", "Format", "Type"))
        figure.savefig(file, format="svg", transparent=True, metadata=blank)
    svg = file.getvalue()
    svg = re.sub(
        r'<style.*?</style>| xmlns(:\w+)?="[^"]*"', "", svg[svg.index("<svg") :], flags=re.S
    )
    return svg.replace(INK, "currentColor")


def _speeds(axes: Axes, run: Run, position: Callable[[int, Trial], float]) -> None:
    """Each trial that was timed, with two standard errors."""
    labelled = set()
    for number, trial in enumerate(run.trials, 1):
        if not trial.timing:
            continue
        label, colour, layer = "other trials", BLUE, 2
        if trial.settings == run.recommended.settings:
            label, colour, layer = "recommended", GREEN, 4
        elif trial.settings == run.given:
            label, colour, layer = "yours", MUTED, 3
        speed = trial.timing.samples_per_second
        axes.errorbar(
            position(number, trial),
            speed,
            2 * speed * abs(trial.timing.error),
            fmt={GREEN: "D", MUTED: "s", BLUE: "o"}[colour],
            color=colour,
            markersize=5,
            zorder=layer,
            label=None if label in labelled else label,
        )
        labelled.add(label)
    axes.set_ylabel("samples/s")
    axes.set_ylim(0, 1.08 * axes.get_ylim()[1])
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))


def _workers(axes: Axes, run: Run) -> None:
    if run.curve:
        axes.plot(
            *zip(*run.curve, strict=True), color=MUTED, linewidth=1, label="model (estimated)"
        )
    if run.verdict and run.verdict.ceiling:
        ceiling = run.verdict.ceiling
        if ceiling < 3 * run.recommended.samples_per_second:
            axes.axhline(ceiling, color=MUTED, linestyle=":", linewidth=1)
            axes.annotate(
                "the step alone", (0.01, ceiling), xycoords=("axes fraction", "data"), va="bottom"
            )
    _speeds(axes, run, lambda _, trial: trial.settings.num_workers)
    axes.set_xlabel("workers")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _memory(axes: Axes, run: Run) -> None:
    axes.axvline(
        max(1, run.limits.memory / MIB), color=RED, linestyle="--", linewidth=1, label="limit"
    )
    _speeds(axes, run, lambda _, trial: max(1, trial.footprint.host / MIB))
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
    axes.tick_params(axis="x", which="minor", labelbottom=False)
    axes.set_xlabel("host memory measured in the trial, MiB")


def _breakdown(axes: Axes, run: Run) -> None:
    largest = sorted(run.breakdown, key=lambda part: -part.seconds)[:10]
    parts = [part for part in run.breakdown if part in largest]
    colours = [GREEN if part.kind == "step" else BLUE for part in parts]
    bars = axes.barh(range(len(parts)), [part.seconds * 1e3 for part in parts], 0.6, color=colours)
    axes.bar_label(bars, [format_seconds(part.seconds) for part in parts], padding=3)
    axes.set_yticks(range(len(parts)), [printable(part.name)[:28] for part in parts])
    axes.invert_yaxis()
    axes.margins(x=0.18)
    axes.set_xlabel("ms for one batch, in one process (the split is estimated)")


def _trials(axes: Axes, run: Run) -> None:
    _speeds(axes, run, lambda number, _: number)
    failed = [number for number, trial in enumerate(run.trials, 1) if trial.failure]
    if failed:
        axes.plot(failed, [0] * len(failed), "x", color=RED, clip_on=False, label="failed")
    axes.set_xlim(0.4, len(run.trials) + 0.6)
    axes.set_xlabel("trial")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
