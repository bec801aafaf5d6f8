"""Pillow: the decoding of JPEG and PNG, and a resize of a whole decoded image.

`Image.open` always runs, so an image has its class, its format and its tags from the file itself.
"""

from __future__ import annotations

import io
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from autotune.fast import pixels
from autotune.fast.calls.answers import Answers, Packed, Source, content
from autotune.loaders.patches import original_of

SHRUNK = 4  # times fewer pixels, from which a resize is worth the digest of its input
_DECODED = ("JpegImageFile", "PngImageFile")


def load(answers: Answers, usual: Callable[[Any], Any], image: Any) -> Any:
    kind, library = type(image), sys.modules["PIL.Image"]
    is_known = kind.__name__ in _DECODED and kind.__module__.startswith("PIL.")
    if not (is_known and image.tile and image.mode in pixels.PIXEL_BYTES and pixels.work_here()):
        return usual(image)
    if getattr(image, "is_animated", False) or image.palette or image.fp is None:
        return usual(image)
    info, is_png = dict(image.info), kind.__name__ == "PngImageFile"
    if is_png and image.png.im_text:
        return usual(image)

    def pack(_: object) -> Packed | None:
        """A PNG may have more to say after its pixels."""
        is_all = image.info == info and not (is_png and (image.text or image.private_chunks))
        return (pixels.array_of(image), None) if is_all else None

    def unpack(array: np.ndarray, _: object) -> Any:
        image.im = pixels.core_of(array, image.mode)
        if image._exclusive_fp and image._close_exclusive_fp_after_loading:
            image.fp.close()
        vars(image).update(tile=[], readonly=0, map=None, fp=None)
        if is_png:
            image.png.close()
            vars(image).update(png=None, _text={})
        return original_of(library.Image.load)(image)

    truncated = sys.modules["PIL.ImageFile"].LOAD_TRUNCATED_IMAGES
    form = image.mode, image.size, repr(image.tile), image.decoderconfig
    answers.decoded.add(image.size)
    arguments = library.__version__, truncated, form
    return answers.answer(
        "Pillow's decoder",
        _source(answers, image.fp),
        arguments,
        partial(usual, image),
        pack,
        unpack,
    )


def _source(answers: Answers, file: Any) -> Source | None:
    if type(file) is io.BytesIO:
        return content(file.getvalue())
    return (
        answers.file(file.fileno()) if type(file) is io.BufferedReader and not file.closed else None
    )


def is_worth_keeping(answers: Answers, image: Any, size: tuple[int, int]) -> bool:
    return (
        image.size in answers.decoded and SHRUNK * size[0] * size[1] <= image.width * image.height
    )


def resize(
    answers: Answers, usual: Callable[..., Any], image: Any, size: Any, *given: Any, **named: Any
) -> Any:
    call = partial(usual, image, size, *given, **named)
    if (
        type(size) is not tuple
        or list(map(type, size)) != [int, int]
        or image.mode not in ("L", "RGB")
    ):
        return call()
    image.load()
    if not (min(size) > 0 and is_worth_keeping(answers, image, size) and pixels.work_here()):
        return call()
    options = [
        int(value) if isinstance(value, int) else value for value in (*given, *named.values())
    ]
    return answers.answer(
        "Image.resize",
        content(pixels.array_of(image)),
        sys.modules["PIL.Image"].__version__,
        call,
        lambda result: (pixels.array_of(result), None),
        lambda array, _: pixels.image_like(image, array),
        variant=(size, options, list(named)),
    )


CALLS = {"PIL.ImageFile:ImageFile.load": load, "PIL.Image:Image.resize": resize}
