"""The report of `autotune run --observe`."""

import shlex
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

from autotune.schema.observed import Observed
from autotune.schema.records import Finding
from autotune.schema.units import format_rate, format_seconds, plural
from autotune.schema.wording import describe_settings, printable

WIDTH = 80
WORTH_TUNING = 0.05  # of the program's time, spent waiting
_BOTTLENECKS = {
    "step": "the step. Faster loading would gain little.",
    "start-up": "the start of each pass: most of the waiting is for a first batch.",
    "computing": "loading, which computes in the training process, as there are no workers.",
    "blocked": "loading, with no workers. Reads mostly do not compute: they wait, as for storage"
    " or a core that another program has.",
    "cores": "the cores, which loading and the step keep full.",
    "few-workers": "the workers, which compute for most of their time while cores are free.",
    "transfer": "receiving batches from the workers, which keeps the training process busy.",
    "blocked-workers": "the workers' reads, which mostly do not compute: they wait, as for"
    " storage, a lock or a core that another program has.",
    "unknown": "loading. The passes were too short to show which part of it.",
}


def loader_text(
    name: str, ranks: Sequence[Observed], bottleneck: str, findings: Sequence[Finding]
) -> str:
    """`ranks` is one loader in each process, and `bottleneck` is that of the longest wait."""
    worst = max(ranks, key=lambda seen: seen.waiting)
    site = f" ({Path(worst.site[0]).name}:{worst.site[1]})" if worst.site else ""
    where = f" on rank {worst.rank}" if len(ranks) > 1 else ""
    passes = "1 pass" if worst.passes == 1 else f"{worst.passes:,} passes"
    paragraphs = [
        f"The loop waits for this loader {worst.waiting:.0%} of the time{where}:"
        f" {format_seconds(worst.waited)} of {format_seconds(worst.loop)}.",
        f"It took {plural(worst.batches, 'batch')} in {passes},"
        f" {format_rate(worst.batches / worst.loop)} a second, with"
        f" {describe_settings(worst.settings)}.",
        f"The bottleneck is {_BOTTLENECKS[bottleneck]}",
    ]
    if bottleneck != "step" and worst.has_device:
        paragraphs.append("The device may have had queued work in those waits, and so idled less.")
    if bottleneck != "step" and not worst.on_main_thread:
        paragraphs.append("A thread takes the batches, so the step itself may wait less.")
    paragraphs += [
        f"  rank {seen.rank} (on {seen.node}) waits {seen.waiting:.0%}"
        for seen in (ranks if len(ranks) > 1 else ())
    ]
    paragraphs += [f"{finding.code}: {finding.message}" for finding in findings]
    return "\n".join([printable(f"== {name}: {worst.dataset}{site} =="), *map(_wrap, paragraphs)])


def closing_text(
    loaders: Mapping[str, Sequence[Observed]], seconds: float, command: Sequence[str] | None
) -> str:
    """What the waits were of the whole program, and what to try next with `command`, if given."""
    waited = sum(fmean(seen.waited for seen in ranks) for ranks in loaders.values())
    share = min(1.0, waited / seconds)
    lines = [
        f"The program ran for {format_seconds(seconds)}, and waited for data {share:.0%} of it."
    ]
    if not command:
        return _wrap(lines[0])
    program = shlex.join(command if command[0].endswith(".py") else ["--", *command])
    if share >= WORTH_TUNING or any(r.waiting > 2 * WORTH_TUNING for r in loaders["train"]):
        lines.append("Next, let it tune its loaders while it trains:")
        options = ""
    else:
        lines.append("Other workers would gain little. To look for a faster batch size:")
        options = "--tune-only --set batch_size=auto "
    following = printable(f"  autotune run {options}-o loader.json {program}")
    return "\n".join([*map(_wrap, lines), following])


def _wrap(text: str) -> str:
    return textwrap.fill(printable(text), WIDTH, break_on_hyphens=False)
