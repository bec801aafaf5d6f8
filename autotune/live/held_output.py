"""What an added worker's reads print or warn of comes out with their batch, if that is used."""

from __future__ import annotations

import io
import pickle
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, field
from typing import Any

from autotune.loaders.patches import item_slot, patched, to

_shown: dict[str, dict[Any, Any]] = defaultdict(dict)  # by file, so that each is shown once


@dataclass
class HeldOutput:
    printed: str = ""
    warned: list[tuple[Warning, str, int]] = field(default_factory=list)

    def let_out(self) -> None:
        """In the training process."""
        if self.printed:
            print(self.printed, end="")
        for warning, file, line in self.warned:
            warnings.warn_explicit(warning, type(warning), file, line, registry=_shown[file])


@contextmanager
def holding_output() -> Iterator[HeldOutput]:
    held = HeldOutput()

    def hold(warning: Warning, category: object, file: str, line: int, *_: object) -> None:
        held.warned.append((_sendable(warning), file, line))

    showing = to(item_slot(vars(warnings), "showwarning"), hold)
    with patched([showing]), redirect_stdout(io.StringIO()) as output:
        yield held
    held.printed = output.getvalue()


def _sendable(warning: Warning) -> Warning:
    with suppress(Exception):
        return pickle.loads(pickle.dumps(warning))
    return UserWarning(str(warning))
