"""Versioned JSON files: written whole or not at all, read with limits."""

import json
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from autotune.errors import TuneError
from search_spaces.text import read_document

CONFIG_FORMAT = "loader-autotune/config"
RUN_FORMAT = "loader-autotune/run"
VERSIONS = {CONFIG_FORMAT: 3, RUN_FORMAT: 3}
# The version that brought each name.
_SINCE = dict.fromkeys(("sample_cache", "read_threads", "batched_reads"), 2)
_SINCE |= dict.fromkeys(("shared_slots", "reuse_workers", "call_cache", "fast_transforms"), 3)
_SINCE |= dict.fromkeys(("static_data", "keep_dir"), 3)
MAX_RUN_BYTES = 16 * 2**20

PathLike = str | os.PathLike[str]


def _as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TuneError(f"Expected the path of a file, not {path!r}.")
    return Path(path).expanduser()


def check_writable(path: PathLike) -> None:
    """Fail now rather than after the long work."""
    target = _as_path(path)
    if target.is_dir():
        raise TuneError(f"Cannot write {path}: it is a folder. Name a file.")
    if not target.parent.is_dir():
        raise TuneError(f"Cannot write {path}: there is no folder {target.parent}. Create it.")
    if not _is_device(target) and not os.access(target.parent, os.W_OK):
        raise TuneError(f"Cannot write {path}: {target.parent} is read-only. Choose another.")


def write_text(path: PathLike, text: str) -> None:
    check_writable(path)
    target = _as_path(path)
    try:
        if _is_device(target):
            target.write_text(text, encoding="utf-8")
        else:
            _replace(target.resolve(), text)
    except OSError as error:
        raise TuneError(f"Cannot write {path}: {error.strerror}.") from None


def _is_device(path: Path) -> bool:
    """/dev/stdout and the like are written to, never replaced."""
    return path.exists() and not path.is_file()


def _replace(target: Path, text: str) -> None:
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("x", encoding="utf-8", errors="replace") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def to_json(kind: str, body: Mapping[str, object], names: Iterable[str] = ()) -> str:
    """In the oldest version that has these names, so that older releases open what they can."""
    version = max((_SINCE.get(name, 1) for name in names), default=1)
    return json.dumps({"format": kind, "version": version, **body}, indent=2) + "\n"


def read_json(path: PathLike) -> tuple[str, dict[str, object]]:
    """Which of our formats a file has, and its body."""
    try:
        body = read_document(_as_path(path), _parse, MAX_RUN_BYTES)
    except ValueError as error:
        raise TuneError(f"{path} {error}.") from None
    if not isinstance(body, dict) or body.get("format") not in (CONFIG_FORMAT, RUN_FORMAT):
        raise TuneError(f'{path} is not a file of loader-autotune: no "format": "{CONFIG_FORMAT}".')
    kind = body.pop("format")
    version = str(body.pop("version", "")).strip().removesuffix(".0")
    if not re.fullmatch(r"[0-9]{1,9}", version) or int(version) < 1:
        raise TuneError(f'{path} has no valid "version"; this release writes {VERSIONS[kind]}.')
    if int(version) > VERSIONS[kind]:
        raise TuneError(
            f"{path} has format version {version}, and this release reads up to {VERSIONS[kind]}."
            " Upgrade loader-autotune."
        )
    return kind, body


def _parse(text: str) -> object:
    return json.loads(text, object_pairs_hook=_without_repeats)


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    members: dict[str, object] = {}
    for name, value in pairs:
        if name in members:
            raise ValueError(f"{name!r} is given twice")
        members[name] = value
    return members
