"""Whether the part of a read that a hit skips sets something for the part that still runs."""

from __future__ import annotations

from collections.abc import Iterable
from types import CodeType
from typing import Any

from torch.utils.data import DataLoader

from autotune.fast.cut import Cut
from autotune.fast.pipelines import helpers_of
from autotune.fast.state import DatasetAlone
from autotune.platform.bytecode import words_in
from autotune.state.reading_code import CONSTRUCTORS
from autotune.state.walk import ReadWalk


def set_for_the_stages(loader: DataLoader, whole: ReadWalk, depth: int | None) -> list[str]:
    """As in `self.norm.mean = mean`. The samples that are tried may all set the same value, so
    this goes by the code. `whole` is of the dataset."""
    if not _stored_by(whole.code.codes):
        return []
    later = ReadWalk(DatasetAlone(Cut(loader.dataset, depth).rests, loader.collate_fn))
    return sorted(_stored_by(whole.code.codes - later.code.codes) & _watched_by(later))


def set_by_a_helper(dataset: Any, whole: ReadWalk, name: str) -> list[str]:
    """As in `self.rate = rate`."""
    functions = [getattr(site.holder, name) for site in helpers_of(dataset) if site.name == name]
    skipped = ReadWalk(DatasetAlone(functions)).code.codes
    used = {name for code in whole.code.codes - skipped for name in words_in(code).names}
    return sorted(_stored_by(skipped) & used & _watched_by(whole))


def _stored_by(codes: Iterable[CodeType]) -> set[str]:
    words = [words_in(code) for code in codes if code.co_name not in CONSTRUCTORS]
    return {name for one in words for name in one.stored | one.assigned if name.isidentifier()}


def _watched_by(walk: ReadWalk) -> set[str]:
    return {p.place.path.rpartition(".")[2] for p in walk.probes if p.kind == "reference"}
