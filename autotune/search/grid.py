"""A search space laid over a loader and a machine: the values that each knob may take."""

import itertools
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from autotune.errors import TuneError
from autotune.schema.records import Limits, Settings, Workload
from search_spaces.knobs import KNOBS, Job
from search_spaces.space import Range, SearchSpace

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Grid:
    given: Settings
    values: Mapping[str, tuple[int, ...]]  # for the knobs that are searched or pinned
    any_workers: range = range(0)  # allowed, though not all are among the values
    together: tuple[str, ...] = ()  # shortcuts that are tried all at once

    def of(self, knob: str) -> tuple[int, ...]:
        return self.values.get(knob, (getattr(self.given, knob),))

    def searches(self, knob: str) -> bool:
        return len(self.of(knob)) > 1

    @property
    def pinned(self) -> Settings:
        """The loader as given, with the knobs that the space pins."""
        pins: dict = {knob: values[0] for knob, values in self.values.items() if len(values) == 1}
        counts = self.of("num_workers")
        if all(bool(count) != bool(self.given.num_workers) for count in counts):
            pins["num_workers"] = counts[0]  # the space itself asks for workers, or for none
        return replace(self.given, **pins)

    def is_legal(self, settings: Settings) -> bool:
        if len({bool(getattr(settings, knob)) for knob in self.together}) > 1:
            return False
        return settings.num_workers > 0 or self.values.get("persistent_workers") != (True,)

    def spans(self, settings: Settings) -> bool:
        """Whether each knob lies between its lowest and its highest value."""
        values = ((getattr(settings, knob), self.of(knob)) for knob in KNOBS)
        return all(
            v is None or v in own or own[0] <= v <= own[-1]
            for v, own in values
            if own[0] is not None
        )

    def nearest(self, asked: Mapping[str, int]) -> Settings:
        """To a sampler's values for the searched knobs."""
        values = {knob: own[0] for knob, own in self.values.items()}
        for knob, value in asked.items():
            exact = knob == "num_workers" and value in self.any_workers
            values[knob] = value if exact else min((abs(v - value), v) for v in self.of(knob))[1]
        return self.given.change(**values)

    def settings(self, shards: int | None = None) -> list[Settings]:
        """Every legal combination, once."""
        workers = set(self.of("num_workers"))
        if shards and self.searches("num_workers"):
            workers |= {shards} & set(self.any_workers)
            # An epoch lasts as long as the worker with the most shards.
            fewest = {math.ceil(shards / w): w for w in sorted(workers, reverse=True) if w}
            workers &= {0, min(self.given.num_workers, shards), *fewest.values()}
            workers = {w for w in workers if w <= shards} or {min(workers)}
        axes: list = [sorted(workers) if k == "num_workers" else self.of(k) for k in KNOBS]
        combined = filter(self.is_legal, itertools.starmap(Settings, itertools.product(*axes)))
        return list(dict.fromkeys(s if s.queued else s.change() for s in combined))


def lay_out(
    space: SearchSpace,
    given: Settings,
    fixed: Mapping[str, str],
    workload: Workload,
    limits: Limits,
) -> Grid:
    """`fixed` names the knobs that cannot change here, and why."""
    values: dict[str, tuple[int, ...]] = {}
    any_workers, together = range(0), []
    shortcuts = workload.shortcuts.offered if workload.shortcuts else {}
    for name, knob in KNOBS.items():
        asked, own = getattr(space, name), getattr(given, name)
        if name in fixed:
            _check_fixed(name, asked, own, fixed[name])
        elif knob.changes_reads and asked != "keep" and name not in shortcuts:
            values[name] = (own,)
        elif knob.changes_reads and asked == "auto":
            values[name] = (own, shortcuts[name])
            together.append(name)
        elif isinstance(asked, tuple):
            values[name] = asked
        elif asked == "auto" and not knob.auto:
            values[name] = (False, True)
        elif asked != "keep":
            assert knob.auto
            job = Job(own or 0, limits.cores, workload.samples, workload.batches)
            low, high = (asked.min, asked.max) if isinstance(asked, Range) else knob.auto(job)
            offered = [*knob.ladder, low, high, job.own]
            if name == "num_workers":
                any_workers = range(low, high + 1)
                offered.append(int(limits.cores))
            inside = {value for value in offered if low <= value <= high}
            values[name] = tuple(sorted(inside | ({own} if asked == "auto" and own else set())))
    grid = Grid(given, values, any_workers, tuple(together))
    if values.get("persistent_workers") == (True,) and grid.of("num_workers") == (0,):
        raise TuneError("persistent_workers=True needs workers. Let the space search num_workers.")
    log.debug("the space is %s", ", ".join(f"{k} {v[0]} to {v[-1]}" for k, v in values.items()))
    return grid


def _check_fixed(knob: str, asked: object, own: object, why: str) -> None:
    """A knob that cannot change may still be offered, as long as its own value is allowed."""
    if isinstance(asked, tuple) and own not in asked and not (own is None and len(asked) > 1):
        raise TuneError(f"Cannot set {knob} to {list(asked)}: {why}. Leave it out of the space.")
