"""A compressed member of an .npz file, and numbers in text. Other arrays are read as fast as the
store is."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from autotune.fast.calls.answers import Answers


def member(answers: Answers, usual: Callable[..., Any], archive: Any, name: object) -> Any:
    source = answers.opened_file(getattr(archive.zip, "fp", None))
    source = source and source.part(len(archive.files))
    return answers.answer("np.load", source, (np.__version__, name), partial(usual, archive, name))


def _parsing(
    name: str, answers: Answers, usual: Callable[..., Any], /, *given: Any, **named: Any
) -> Any:
    is_file = given and isinstance(given[0], str | os.PathLike) and _MAY_WARN.isdisjoint(named)
    options = list(map(_type_by_name, (*given[1:], *named.values())))
    return answers.answer(
        name,
        answers.file(given[0]) if is_file else None,
        (np.__version__, options, list(named)),
        partial(usual, *given, **named),
    )


def _type_by_name(option: object) -> object:
    is_number = any(option is kind for kind in _NUMBERS)
    return repr(option) if is_number else option


_MAY_WARN = frozenset({"invalid_raise", "max_rows"})  # of the lines that it skips
_NUMBERS = float, int, bool, *np.sctypeDict.values()
CALLS = {
    "numpy.lib.npyio:NpzFile.__getitem__": member,
    **{f"numpy:{name}": partial(_parsing, f"np.{name}") for name in ("loadtxt", "genfromtxt")},
}
