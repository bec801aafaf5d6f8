"""OpenCV's decoders."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from autotune.fast.calls.answers import Answers, content, is_numeric


def imread(answers: Answers, usual: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
    source = answers.file(given[0]) if given and isinstance(given[0], str | os.PathLike) else None
    arguments = sys.modules["cv2"].__version__, given[1:], list(named.items())
    return answers.answer("cv2.imread", source, arguments, partial(usual, *given, **named))


def imdecode(answers: Answers, usual: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
    source = content(given[0]) if given and is_numeric(given[0]) else None
    arguments = sys.modules["cv2"].__version__, given[1:], list(named.items())
    return answers.answer("cv2.imdecode", source, arguments, partial(usual, *given, **named))


CALLS = {"cv2:imread": imread, "cv2:imdecode": imdecode}
