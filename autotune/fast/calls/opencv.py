"""OpenCV's decoders, and its slower ways to resize a whole decoded image."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from autotune.fast.calls.answers import Answers, Source, content, is_numeric


def imread(answers: Answers, usual: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
    source = answers.file(given[0]) if given and isinstance(given[0], str | os.PathLike) else None
    return _decoded("cv2.imread", answers, source, partial(usual, *given, **named))


def imdecode(answers: Answers, usual: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
    source = content(given[0]) if given and is_numeric(given[0]) else None
    return _decoded("cv2.imdecode", answers, source, partial(usual, *given, **named))


def _decoded(name: str, answers: Answers, source: Source | None, call: partial[Any]) -> Any:
    arguments = sys.modules["cv2"].__version__, call.args[1:], list(call.keywords.items())
    image = answers.answer(name, source, arguments, call)
    answers.decoded.add(getattr(image, "shape", ())[:2])
    return image


def resize(answers: Answers, usual: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
    """The other filters take about as long as the digest of their input."""
    library, method = sys.modules["cv2"], named.get("interpolation")
    slow = library.INTER_AREA, library.INTER_CUBIC, library.INTER_LANCZOS4
    is_whole = given and is_numeric(given[0]) and given[0].shape[:2] in answers.decoded
    if not (is_whole and type(method) is int and method in slow):
        return usual(*given, **named)
    code = library.getCPUFeaturesLine(), library.useOptimized(), library.ipp.useIPP()  # they round
    return answers.answer(
        "cv2.resize",
        content(given[0]),
        (library.__version__, code),
        partial(usual, *given, **named),
        variant=(given[1:], list(named.items())),
    )


CALLS = {"cv2:imread": imread, "cv2:imdecode": imdecode, "cv2:resize": resize}
