"""soundfile's decoder, for a whole sound or for one part of it."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from autotune.fast.calls.answers import Answers, content, is_numeric


def read(answers: Answers, usual: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
    file: Any = given[0] if given else None
    library = sys.modules["soundfile"]
    is_in_memory = type(file) is io.BytesIO and not file.tell()
    source = answers.file(file) if isinstance(file, str | os.PathLike) else None
    source = content(file.getvalue()) if is_in_memory else source

    def unpack(wave: Any, note: list[int]) -> object:
        if is_in_memory:
            file.seek(note[1])
        return wave, note[0]

    sound = answers.answer(
        "soundfile.read",
        source,
        (library.__version__, library.__libsndfile_version__),
        partial(usual, *given, **named),
        lambda sound: (
            (sound[0], (sound[1], is_in_memory and file.tell())) if is_numeric(sound[0]) else None
        ),
        unpack,
        variant=(given[1:], list(named.items())) if given[1:] or named else None,
    )
    answers.decoded.add(len(sound[0]))
    return sound


CALLS = {"soundfile:read": read}
