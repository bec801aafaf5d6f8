"""Whether the part of a read that a hit skips sets something for the part that still runs."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any

from torch.utils.data import DataLoader

from autotune.fast.cut import Cut
from autotune.fast.deferred import NeedsTheResult
from autotune.fast.helpers import Helper, helpers_of
from autotune.fast.state import DatasetAlone
from autotune.loaders.patches import patched, to
from autotune.platform.bytecode import words_in
from autotune.platform.signal_errors import suppress
from autotune.state.probes import Probe, holder_of, name_in
from autotune.state.reading_code import CONSTRUCTORS
from autotune.state.walk import ReadWalk
from autotune.state.writes import WriteJudge, holds_handles


def set_for_the_stages(loader: DataLoader, judge: WriteJudge, depth: int | None) -> list[str]:
    """As in `self.norm.mean = mean`. The samples that are tried may all set the same value, so
    this goes by the code. `judge` has seen the dataset's reads."""
    whole, filled = judge.last.walk, _filled(judge)
    if not (filled or _stored_by(whole.code.codes)):
        return []
    later = ReadWalk(DatasetAlone(Cut(loader.dataset, depth).rests, loader.collate_fn))
    skipped, shared = (
        whole.code.codes - later.code.codes,
        set(map(id, later.containers_and_buffers.values())),
    )
    passed = {name_in(path) for path, table in filled.items() if id(table) in shared}
    return sorted((_stored_by(skipped) & _watched_by(later)) | (passed & named_by(skipped)))


def why_not_skipped(dataset: Any, judge: WriteJudge, helper: Helper) -> str:
    """As with `self.rate = rate` or `self.rates[path] = rate`, inside it or before it."""
    functions = [one.site.function for one in helpers_of(dataset) if one.name == helper.name]
    whole, own = judge.last.walk, ReadWalk(DatasetAlone(functions))
    skipped, name = own.code.codes, helper.name.removeprefix("self.")
    used = named_by(whole.code.codes - skipped)
    used |= {_name_in(probe.place.path) for probe in whole.probes if not probe.place.is_users}
    written = _stored_by(skipped) | (set(map(name_in, _filled(judge))) & named_by(skipped))
    if names := written & used & _watched_by(whole):
        return f"{name} sets {min(names)} for the rest of the read. Return it"
    references = (probe for probe in own.probes if probe.kind == "reference")
    handles = {_name_in(probe.place.path) for probe in references if holds_handles(probe.read())}
    uses = _watched_by(own) | {name for code in skipped for name in words_in(code).own_subscripts}
    if names := (_stored_by(whole.code.codes - skipped) & uses) - handles:
        return f"the read sets {min(names)} for {name}. Pass it as an argument"
    return ""


def _filled(judge: WriteJudge) -> dict[str, object]:
    """The containers and arrays that reads were seen to write to, by path."""
    tables = judge.last.walk.containers_and_buffers
    return {path: tables[path] for path in map(holder_of, judge.paths) if path in tables}


def named_by(codes: Iterable[CodeType]) -> set[str]:
    return {name for code in codes for name in (*words_in(code).names, *code.co_freevars)}


def _stored_by(codes: Iterable[CodeType]) -> set[str]:
    words = [words_in(code) for code in codes if code.co_name not in CONSTRUCTORS]
    return {name for one in words for name in one.stored | one.assigned if name.isidentifier()}


def _watched_by(walk: ReadWalk) -> set[str]:
    return {_name_in(p.place.path) for p in walk.probes if p.kind == "reference"}


def _name_in(path: str) -> str:
    return path.rpartition(".")[2]


class _Int(int):
    """Python has only one of each small number."""


def overwritten_by(read: Callable[[], object], probes: Iterable[Probe]) -> list[str]:
    """Runs it, to find stores that no name shows, such as `setattr`. Each value has an equal twin
    in its place meanwhile, since a read may store what was there."""
    slots = [(p, twin) for p in probes if p.kind == "reference" and (twin := _twin_of(p.read()))]
    with patched(to(probe.source, twin[0]) for probe, twin in slots):
        twins = [(probe, probe.read()) for probe, _ in slots]  # two probes may share a place
        with suppress(Exception, NeedsTheResult):
            read()
        return [probe.place.path for probe, twin in twins if probe.read() is not twin]


def _twin_of(value: Any) -> list[object]:
    """Empty for what has none."""
    if type(value) is int:
        return [_Int(value)]
    if type(value) is tuple and value:
        return [(*value,)]
    return [pickle.loads(pickle.dumps(value))] if type(value) in (float, str) else []
