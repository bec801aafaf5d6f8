"""The finished workloads of an arena run, on disk, so that a run that is cut off can go on."""

from __future__ import annotations

import hashlib
import json
import os
from importlib.metadata import version
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
MEASURED_CODE = ("autotune", "search_spaces", "benchmarks")


class Journal:
    """Refuses to mix results of different code or options. Without a path, it saves nothing."""

    def __init__(self, path: Path | None, options: dict[str, Any]) -> None:
        self._path = path
        cores = len(os.sched_getaffinity(0))
        self._terms = {**options, "code": _code_digest(), "torch": version("torch"), "cores": cores}
        self.finished: dict[str, Any] = self._read(path) if path and path.exists() else {}
        try:
            self._save()  # fail now, not after the first workload
        except OSError as error:
            raise ValueError(f"cannot write {path}: {error.strerror}. Name another file.") from None

    def add(self, workload: str, result: Any) -> None:
        self.finished[workload] = result
        self._save()

    def _read(self, path: Path) -> dict[str, Any]:
        try:
            saved = json.loads(path.read_text())
            changed = [name for name, value in self._terms.items() if saved["terms"][name] != value]
            finished = saved["finished"]
        except (OSError, ValueError, KeyError, TypeError):
            raise ValueError(f"{path} is not an arena journal. Name a new file.") from None
        if changed:
            raise ValueError(f"{path} was begun with other {', '.join(changed)}. Name a new file.")
        return finished

    def _save(self) -> None:
        if not self._path:
            return
        draft = self._path.with_name(self._path.name + ".part")
        with draft.open("w") as file:
            json.dump({"terms": self._terms, "finished": self.finished}, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._path)


def _code_digest() -> str:
    files = sorted(path for folder in MEASURED_CODE for path in (ROOT / folder).rglob("*.py"))
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in files)).hexdigest()
