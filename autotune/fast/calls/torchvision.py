"""torchvision's decoders, on the CPU."""

from __future__ import annotations

import enum
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from autotune.fast.calls.answers import Answers
from autotune.fast.calls.tensors import packed_tensor, tensor_content, unpacked_tensor


def _decoding(
    name: str, answers: Answers, usual: Callable[..., Any], /, *given: Any, **named: Any
) -> Any:
    first = given[0] if given else None
    source = answers.file(first) if isinstance(first, str | os.PathLike) else tensor_content(first)
    options = [v.name if isinstance(v, enum.Enum) else v for v in (*given[1:], *named.values())]
    arguments = sys.modules["torchvision"].__version__, options, list(named)
    call = partial(usual, *given, **named)
    return answers.answer(name, source, arguments, call, packed_tensor, unpacked_tensor)


CALLS = {
    f"torchvision.io:{name}": partial(_decoding, name)
    for name in ("read_image", "decode_image", "decode_jpeg", "decode_png", "decode_webp")
}
