"""Where one batch's time goes. The parts sum to what the trials measured."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from autotune.schema.records import Part, Timing

READING = "reading"  # what no function can be named for
WAITING = "waiting on storage"


def account(timings: Sequence[Timing], profile: Sequence[Part], copy: float) -> list[Part]:
    """`timings` are of one setting, and give each total. `profile` only divides the reading.
    `copy` is the part of the step that moves the batch to the device."""
    reads = [read for timing in timings for read in timing.reads]
    parts = []
    if reads:
        cpu, blocked = (fmean(column) for column in zip(*reads, strict=True))
        parts = _divided(cpu + blocked, blocked, profile)
    if moving := fmean(timing.send_cpu + timing.receive_cpu for timing in timings):
        parts.append(Part("between processes", "transfer", moving))
    step = fmean(max(timing.step, timing.device) for timing in timings)
    if copy:
        parts.append(Part("copy to the device", "copy", min(copy, step)))
    return [*parts, Part("step", "step", max(0.0, step - copy))]


def _divided(seconds: float, blocked: float, profile: Sequence[Part]) -> list[Part]:
    total = sum(part.seconds for part in profile)
    if not total:
        return _divided(seconds, blocked, [Part(READING, "read", 1.0)])
    parts = [replace(part, seconds=part.seconds * seconds / total) for part in profile]
    reading = [part for part in parts if part.kind == "read"]
    in_reading = sum(part.seconds for part in reading)
    if not in_reading:
        return parts
    waiting = min(blocked, in_reading)  # the rest was spent in a transform, and stays its own
    slowest = max(reading, key=lambda part: part.seconds)
    is_named = slowest.name != READING and slowest.seconds >= waiting / 2
    # The wait is named for the slowest part, so it comes out of that one first.
    own = min(waiting, slowest.seconds) if is_named else 0.0
    rest = [replace(p, seconds=p.seconds - own) if p is slowest else p for p in reading]
    left = (in_reading - waiting) / (in_reading - own or 1)
    return [
        Part(f"waiting in {slowest.name}" if is_named else WAITING, "read", waiting),
        *(replace(part, seconds=part.seconds * left) for part in rest),
        *(part for part in parts if part.kind != "read"),
    ]
