"""A folder of runs, one for each job, machine and space. Files are replaced whole: no locks."""

import hashlib
import logging
import warnings
from pathlib import Path

from autotune.errors import TuneError
from autotune.result import load_run, run_as_json
from autotune.schema import files
from autotune.schema.records import Limits, Run
from search_spaces.knobs import KNOBS, Settings

log = logging.getLogger(__name__)

_STILL_ENOUGH = 0.8  # of the shared memory and open files that the tuning had
_FIRST_KNOBS = 7  # those of release 0.1.0


def _key(identity: object) -> str:
    """Its `repr`, less later knobs at their defaults, so that older entries are still found."""
    text = repr(identity).replace(", sample_cache_dir=None", "")
    text = text.replace(", static_data=False", "").replace(", keep_dir=None, keep_limit=None", "")
    for name in list(KNOBS)[_FIRST_KNOBS:]:
        for default in (getattr(Settings, name), "keep"):
            text = text.replace(f", {name}={default!r}", "")
    return text


def entry_in(folder: files.PathLike, *identity: object) -> Path:
    """The file for whatever `identity` describes, in a folder that is made if need be."""
    try:
        Path(folder).expanduser().mkdir(parents=True, exist_ok=True)
    except (OSError, TypeError) as error:
        raise TuneError(f"Cannot use cache={folder!r} as a folder: {error}") from None
    name = hashlib.sha256(_key(identity).encode()).hexdigest()[:20]
    return Path(folder).expanduser() / f"{name}.json"


def read_entry(path: Path, limits: Limits) -> Run | None:
    """None if it is missing or damaged, or may no longer fit."""
    try:
        run = load_run(path)
    except TuneError as error:
        log.debug("no cached result: %s", error)
        return None
    then, needs = run.limits, run.recommended.host_memory_bytes
    shared, descriptors = limits.shared_memory, limits.open_files
    short_of_shared = shared is not None and shared < min(
        needs, _STILL_ENOUGH * (then.shared_memory or 0)
    )
    short_of_files = descriptors is not None and descriptors < _STILL_ENOUGH * (
        then.open_files or 0
    )
    fits = needs <= limits.memory and not (short_of_shared or short_of_files)
    log.debug("the cached result %s %s", path, "is used" if fits else "no longer fits")
    return run if fits else None


def write_entry(path: Path, run: Run) -> None:
    try:
        files.write_text(path, run_as_json(run))
    except TuneError as error:  # the result is still good
        warnings.warn(f"The result was not cached. {error}", stacklevel=2)
