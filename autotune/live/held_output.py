"""What an added worker's reads print or warn of comes out with their batch, if that is used."""

from __future__ import annotations

import io
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from typing import Any

from autotune.loaders.patches import patched
from autotune.state import libraries
from autotune.state.file_events import patches_for

_shown: dict[str, dict[Any, Any]] = defaultdict(dict)  # by file, so that each is shown once


@dataclass
class HeldOutput:
    printed: str = ""
    warned: list[tuple[str, type[Warning], str, int]] = field(default_factory=list)

    def let_out(self) -> None:
        """In the training process."""
        if self.printed:
            print(self.printed, end="")
        for text, category, file, line in self.warned:
            warnings.warn_explicit(text, category, file, line, registry=_shown[file])


@contextmanager
def holding_output() -> Iterator[HeldOutput]:
    held = HeldOutput()

    def hold(show: object, warning: warnings.WarningMessage) -> None:
        category = next(kind for kind in warning.category.__mro__ if "<" not in kind.__qualname__)
        held.warned.append((str(warning.message), category, warning.filename, warning.lineno))

    patches = patches_for(libraries.SHOWS_A_WARNING, hold, [])
    with patched(patches), redirect_stdout(io.StringIO()) as output:
        yield held
    held.printed = output.getvalue()
