"""Where the ranks of a job leave their results for rank 0, which may be on another node.

It is a key of the process group's store. No rank ever waits for another here.
"""

import functools
import os
from contextlib import suppress

from pydantic import TypeAdapter
from torch.distributed import Store

from autotune.loaders.torch_internals import default_store
from autotune.machine.ranks import process_group
from autotune.schema.records import RankResult


class RankBoard:
    """For one loader, by a name that it has on every rank."""

    def __init__(self, loader: str) -> None:
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._key = f"autotune/live/{attempt}/{loader}"
        self._store: Store | None = None  # kept, since a script ends its group before it exits
        self._posts = 0
        self._results: dict[int, RankResult] = {}

    def post(self, result: RankResult) -> None:
        if process_group():
            with suppress(RuntimeError):  # a lost report must not end the training
                self._store = default_store()
                line = f"{_records().dump_json(result).decode()}\n"
                self._store.append(self._key, line)  # type: ignore[attr-defined]
                self._store.add(f"{self._key}/posts", 1)

    def results(self) -> tuple[RankResult, ...]:
        """The latest of each rank."""
        with suppress(RuntimeError):
            if self._store and (posts := self._store.add(f"{self._key}/posts", 0)) > self._posts:
                lines = self._store.get(self._key).splitlines()[self._posts :]
                self._results |= {one.rank: one for one in map(_records().validate_json, lines)}
                self._posts = posts
        return tuple(result for _, result in sorted(self._results.items()))


@functools.cache
def _records() -> TypeAdapter[RankResult]:
    return TypeAdapter(RankResult)
