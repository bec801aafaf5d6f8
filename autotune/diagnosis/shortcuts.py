"""Findings about the knobs of `fast`."""

from __future__ import annotations

import math
from collections.abc import Iterator

from autotune.model.predictor import Predictor
from autotune.schema.records import NO_WAITS, Finding, Run
from autotune.schema.units import format_bytes
from search_spaces.knobs import READ_KNOBS

NOTABLE_GAIN = 1.15
_EITHER = 'space="fast", or --space fast'
MOST_COUNTS = 16  # of workers, that the estimate looks at


def on_shortcuts(run: Run, predictor: Predictor, is_launched: bool) -> Iterator[Finding]:
    if not (found := run.workload.shortcuts):
        return
    if not any(knob in run.tuned for knob in READ_KNOBS):
        yield from _gain_forgone(run, predictor, "--space fast" if is_launched else _EITHER)
        return
    if "sample_cache" in run.tuned and not (found.is_cached or found.can_batch):
        yield Finding("not-cached", f"No sample can be cached: {found.why_no_cache}.")
    if found.why_no_kernels:
        yield Finding(
            "not-tunable", f"Kernels would speed up its transforms, but {found.why_no_kernels}."
        )
    if "read_threads" in run.tuned and found.why_no_threads not in (
        "",
        NO_WAITS,
        found.why_no_cache,
    ):
        yield Finding("not-tunable", f"read_threads is not tunable here: {found.why_no_threads}.")


def _gain_forgone(run: Run, predictor: Predictor, how: str) -> Iterator[Finding]:
    found, best = run.workload.shortcuts, run.recommended.settings
    if not (found and found.offered):
        return
    most = max(best.num_workers, math.ceil(run.limits.cores))
    counts = {best.num_workers, *range(0, most + 1, 1 + most // MOST_COUNTS)}
    options = [best.change(num_workers=count, **found.offered) for count in counts]
    own, *others = predictor.modelled([best, *options])
    gain = max(others) / own
    if run.verdict and run.verdict.ceiling:
        gain = min(gain, run.verdict.ceiling / run.recommended.samples_per_second)
    if gain > NOTABLE_GAIN:
        epochs, cost = "epochs", ""
        if found.is_cached:
            epochs, cost = (
                "epochs after the first",
                f", for {format_bytes(found.cache_bytes)} of memory",
            )
        yield Finding(
            "closed-knob",
            f"With {', '.join(found.offered)}, {epochs} might be {gain:.1f}x as fast"
            f" (estimated){cost}. The batches stay the same. To allow it: {how}.",
        )
