"""A folder of runs, one for each job, machine and space. Files are replaced whole: no locks."""

from __future__ import annotations

import hashlib
import warnings
from pathlib import Path

from autotune import storage
from autotune.errors import TuneError
from autotune.fingerprint import take_fingerprint
from autotune.loaders.describe import name_of
from autotune.records import Limits, Run
from autotune.request import Request
from autotune.result import load_run, run_as_json


def entry_in(folder: storage.PathLike, *identity: object) -> Path:
    """The file for whatever `identity` describes, in a folder that is made if need be."""
    try:
        Path(folder).expanduser().mkdir(parents=True, exist_ok=True)
    except (OSError, TypeError) as error:
        raise TuneError(f"Cannot use cache={folder!r} as a folder: {error}") from None
    name = hashlib.sha256(repr(identity).encode()).hexdigest()[:20]
    return Path(folder).expanduser() / f"{name}.json"


def read_entry(path: Path, limits: Limits) -> Run | None:
    """None if it is missing or damaged, or may no longer fit."""
    try:
        run = load_run(path)
    except TuneError:
        return None
    then, needs = run.limits, run.recommended.host_memory_bytes
    shared, files = limits.shared_memory, limits.open_files
    short_of_shared = shared is not None and shared < min(needs, 0.8 * (then.shared_memory or 0))
    short_of_files = files is not None and files < 0.8 * (then.open_files or 0)
    return None if needs > limits.memory or short_of_shared or short_of_files else run


def write_entry(path: Path, run: Run) -> None:
    try:
        storage.write_text(path, run_as_json(run))
    except TuneError as error:  # the result is still good
        warnings.warn(f"The result was not cached. {error}", stacklevel=2)


class Cache:
    """The entry for one call of `tune`."""

    def __init__(
        self, folder: storage.PathLike, key: str | None, request: Request, limits: Limits
    ) -> None:
        source, self._limits = request.source, limits
        weights = sum(p.numel() for m in request.state.modules for p in m.parameters(False))
        self._path = entry_in(
            folder,
            key,
            take_fingerprint(source.loader, limits.ranks),
            (source.given, source.has_batch_size, sorted(source.fixed)),
            name_of(source.inner.collate_fn),
            (request.space, request.memory_limit, str(request.device)),
            (request.step is not None and name_of(request.step), weights, request.step_time),
        )

    def find(self) -> Run | None:
        return read_entry(self._path, self._limits)

    def keep(self, run: Run) -> None:
        write_entry(self._path, run)
