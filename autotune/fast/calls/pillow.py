"""Pillow: the decoding of JPEG and PNG, and a resize of a whole decoded image.

`Image.open` always runs, so an image has its class, its format and its tags from the file itself.
"""

from __future__ import annotations

import enum
import io
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from autotune.fast import pixels
from autotune.fast.calls.answers import Answers, Source, content, is_simple, zip_member
from autotune.fast.calls.decoded_image import RESIZE, DecodedImage, Part
from autotune.platform.bytecode import drops_the_result

SHRUNK = 4  # times fewer pixels, from which a resize is worth the digest of its input
# The bytes of pixels, below which decoding is quicker than a hit.
LEAST_BYTES = {"JpegImageFile": 40_000, "PngImageFile": 10_000}
_MODES = frozenset({*pixels.PIXEL_BYTES, "P", "LA", "I;16"})  # the last three: masks and depths


def load(answers: Answers, usual: Callable[[Any], Any], image: Any) -> Any:
    """Outside Pillow, a call whose result is dropped only asks whether the file decodes."""
    caller = sys._getframe(3)
    is_pillows = caller.f_globals.get("__name__", "").startswith("PIL.")
    if image.tile:
        _load_unread(answers, usual, image)
    is_idle = pixels.unread_pixels(image) and not is_pillows and drops_the_result(caller)
    return None if is_idle else usual(image)


def _load_unread(answers: Answers, usual: Callable[[Any], Any], image: Any) -> None:
    kind = type(image)
    is_known = kind.__name__ in LEAST_BYTES and kind.__module__.startswith("PIL.")
    if not (is_known and image.mode in _MODES and pixels.work_here()):
        return
    if image.width * image.height * len(image.getbands()) < LEAST_BYTES[kind.__name__]:
        return
    if getattr(image, "is_animated", False) or image.fp is None:
        return
    info, is_png = dict(image.info), kind.__name__ == "PngImageFile"
    if (is_png and image.png.im_text) or not (source := _source(answers, image.fp)):
        return
    answers.decoded.add(image.size)
    decoded = DecodedImage(answers, image, source)
    if decoded.find(image):
        _close_as_loading_does(image, is_png)
    else:
        _, seconds = answers.timed(source, partial(usual, image))
        has_more = image.info != info or (is_png and (image.text or image.private_chunks))
        if seconds is None or has_more or not decoded.adopt(image, seconds):
            return
    may_wait = image.mode in pixels.PIXEL_BYTES and not (
        image.palette or answers.looks_inside_images
    )
    image.im = pixels.Unread(image, decoded) if may_wait else decoded.core()


def _close_as_loading_does(image: Any, is_png: bool) -> None:
    if image._exclusive_fp and image._close_exclusive_fp_after_loading:
        image.fp.close()
    image.tile, image.readonly, image.map, image.fp = [], 0, None, None
    if is_png:
        image.png.close()
        vars(image).update(png=None, _text={})


def convert(
    answers: Answers, usual: Callable[..., Any], image: Any, /, *given: Any, **named: Any
) -> Any:
    """To the mode that it has, which is a copy."""
    mode = [*given, *named.values()]
    if list(map(type, mode)) == [str] and mode[0] == image.mode and named.keys() <= {"mode"}:
        if _is_stock(image):
            pixels.load(image)
        if unread := pixels.unread_pixels(image):
            twin = image._new(image.im)
            twin.im = pixels.Unread(twin, unread)
            return twin
    return usual(image, *given, **named)


def tobytes(
    answers: Answers, usual: Callable[..., Any], image: Any, /, *given: Any, **named: Any
) -> Any:
    """By which NumPy reads an image. The store holds these very bytes."""
    if not (given or named) and _is_stock(image) and image.mode in ("L", "RGB"):
        pixels.load(image)
        if unread := _unread_as_it_is(image):
            return unread.tobytes()
    return usual(image, *given, **named)


def crop(
    answers: Answers, usual: Callable[..., Any], image: Any, /, *given: Any, **named: Any
) -> Any:
    """Of the store's pixels, only those inside the box are ever copied."""
    box: Any = given[0] if len(given) == 1 and not named else None
    is_box = type(box) in (tuple, list) and list(map(type, box)) == [int] * 4
    if is_box and _is_stock(image):
        left, top, right, bottom = box
        if 0 <= left < right <= image.width and 0 <= top < bottom <= image.height:
            pixels.load(image)
            unread = _unread_as_it_is(image)
            if unread and (part := unread.part(slice(top, bottom), slice(left, right))):
                twin = image._new(image.im)
                twin._size = right - left, bottom - top
                twin.im = pixels.Unread(twin, part)
                return twin
    return usual(image, *given, **named)


def _unread_as_it_is(image: Any) -> DecodedImage | Part | None:
    unread = pixels.unread_pixels(image)
    if not isinstance(unread, DecodedImage | Part):
        return None
    return unread if (image.mode, image.size) == (image.im.mode, image.im.size) else None


def _is_stock(image: Any) -> bool:
    return type(image).__module__.startswith("PIL.")


def _source(answers: Answers, file: Any) -> Source | None:
    if type(file) is io.BytesIO:
        return content(file.getvalue())
    return answers.opened_file(file) or zip_member(file)


def is_worth_keeping(answers: Answers, image: Any, size: tuple[int, int]) -> bool:
    """A resize of an image that is loaded."""
    before, after = image.width * image.height, size[0] * size[1]
    if isinstance(pixels.unread_pixels(image), DecodedImage):
        return 0 < after < before
    return image.size in answers.decoded and 0 < SHRUNK * after <= before


def resize(
    answers: Answers, usual: Callable[..., Any], image: Any, /, *given: Any, **named: Any
) -> Any:
    def call(image: Any) -> Any:
        return usual(image, *given, **named)

    size: Any = given[0] if given else named.get("size")
    if not (pixels.is_size(size) and _is_stock(image) and image.mode in ("L", "RGB")):
        return call(image)
    pixels.load(image)
    options = [int(v) if isinstance(v, enum.IntEnum) else v for v in (*given, *named.values())]
    variant = options, list(named)
    if not (is_worth_keeping(answers, image, size) and is_simple(variant) and pixels.work_here()):
        return call(image)
    if isinstance(unread := pixels.unread_pixels(image), DecodedImage):
        return unread.resized(image, repr(variant), call)
    return answers.answer(
        RESIZE,
        content(pixels.array_of(image)),
        sys.modules["PIL.Image"].__version__,
        partial(call, image),
        lambda result: (pixels.array_of(result), None),
        lambda array, _: pixels.image_like(image, array),
        variant,
    )


CALLS = {
    "PIL.ImageFile:ImageFile.load": load,
    "PIL.Image:Image.convert": convert,
    "PIL.Image:Image.crop": crop,
    "PIL.Image:Image.resize": resize,
    "PIL.Image:Image.tobytes": tobytes,
}
