"""Runs a `Compose`: each run of known stages through the kernels, any other as it is written.

Any other still gains where it resizes, rotates, blurs, recolours or converts an image.
"""

from __future__ import annotations

import copy
import logging
import math
import random
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from time import thread_time
from types import FunctionType
from typing import Any

import torch

from autotune.fast import pixels
from autotune.fast.kernels import affine, blur, colours, endings, geometry
from autotune.fast.kernels.build import kernels
from autotune.loaders.describe import name_of
from autotune.loaders.patches import Patch, calls_to, library_slot
from autotune.loaders.torch_internals import has_hooks
from autotune.platform.signal_errors import raise_if_from_a_handler
from autotune.platform.threads import on_the_main_thread

log = logging.getLogger(__name__)

COMPOSES = (
    f"{geometry.V1}:Compose.__call__",
    "torchvision.transforms.v2._container:Compose.forward",
)
RANDOM_APPLIES = (
    f"{geometry.V1}:RandomApply.forward",
    "torchvision.transforms.v2._container:RandomApply.forward",
)
TO_TENSOR = "torchvision.transforms.functional:to_tensor"
_IMAGE_METHODS: dict[str, tuple[Callable[..., dict[str, Any]], geometry.Stage]] = {
    "PIL.Image:Image.resize": (geometry.resize_arguments, geometry.resize_call),
    "PIL.Image:Image.transform": (affine.known_arguments, affine.transform_call),
    "PIL.Image:Image.filter": (blur.known_arguments, blur.filter_call),
}
LEAST_PIXELS = 80 * 80  # for a call on its own: Pillow is quicker with fewer, and with grey ones
FIRST_CHECKS, CHECK_EVERY = 2, 256  # results of each run that are compared with the library's
_MOVES = geometry.STAGES | colours.STAGES
_RESIZE = _MOVES[geometry.V1, "Resize"]
_LIBRARIES = ("torchvision.", "timm.")
_METHODS = ("forward", "__call__", "transform", "_transform", "get_params", "make_params")
ResizeIsCached = Callable[[Any, tuple[int, int]], bool]


@dataclass
class _Run:
    """Known stages that follow each other."""

    moves: list[tuple[Any, geometry.Stage]]
    ending: list[tuple[Any, tuple[str, ...]]]

    @cached_property
    def stages(self) -> list[Any]:
        return [stage for stage, _ in (*self.moves, *self.ending)]

    @cached_property
    def kind(self) -> tuple[object, ...]:
        return (*map(type, self.stages), *(move for _, move in self.moves))

    @cached_property
    def after_the_first(self) -> _Run:
        return _Run(self.moves[1:], self.ending)


def _name_if_stock(stage: Any) -> tuple[str, str] | None:
    """None for a stage that is hooked or patched."""
    kind = type(stage)
    if not kind.__module__.startswith(_LIBRARIES) or has_hooks(stage):
        return None
    for name in _METHODS:
        method = getattr(kind, name, None)
        home = method.__globals__.get("__name__", "") if type(method) is FunctionType else "torch."
        if name in vars(stage) or not home.startswith(("torch.", *_LIBRARIES)):
            return None
    return kind.__module__, kind.__name__


def plan_of(stages: Sequence[Any]) -> list[Any]:
    """Runs, and the stages between them."""
    plan: list[Any] = []
    for stage in stages:
        name, run = _name_if_stock(stage), plan[-1] if plan and type(plan[-1]) is _Run else None
        if name and name in endings.LATER and run and run.ending:
            run.ending.append((stage, endings.LATER[name]))
        elif name and (name in _MOVES or name in endings.FIRST):
            if not run or run.ending:
                plan.append(run := _Run([], []))
            if name in endings.FIRST:
                run.ending.append((stage, endings.FIRST[name]))
            else:
                run.moves.append((stage, _MOVES[name]))
        else:
            plan.append(stage)
    # Pillow crops and flips as fast as we do.
    return [
        one
        for step in plan
        for one in (step.stages if type(step) is _Run and not _gains(step) else [step])
    ]


def _gains(run: _Run) -> bool:
    names = (type(stage).__name__ for stage, _ in run.moves)
    return bool(run.ending) or any("Resize" in name or name == "ColorJitter" for name in names)


class Pipelines:
    """Of one process."""

    def __init__(self, resize_is_cached: ResizeIsCached | None = None) -> None:
        self.resize_is_cached = resize_is_cached
        self._plans: dict[tuple[int, ...], tuple[list[Any], list[Any]]] = {}
        self._calls: Counter[object] = Counter()
        self._failed: set[object] = set()
        self._is_in_a_run = False
        self.known: dict[str, None] = {}  # the names of the stages that have kernels
        self.seconds: Counter[str] | None = None  # of each other stage, if they are to be timed
        self._timed = 0.0  # in all pipelines so far, so that one within another counts once

    def patches(self) -> list[Patch]:
        calls: dict[str, Callable[..., Any]] = dict.fromkeys(COMPOSES, self._compose)
        calls |= {name: partial(self._method, name) for name in _IMAGE_METHODS}
        calls |= dict.fromkeys(RANDOM_APPLIES, self._random_apply)
        calls |= {name: partial(self._adjust, name) for name in colours.FUNCTIONS}
        calls[TO_TENSOR] = self._to_tensor
        return [
            calls_to(slot, call) for path, call in calls.items() if (slot := library_slot(path))
        ]

    def begin_batch(self) -> None:
        """The script may have hooked or patched a stage since the last."""
        self._plans.clear()

    def _compose(
        self, usual: Callable[..., Any], pipeline: Any, /, *given: Any, **named: Any
    ) -> Any:
        if not _is_usual_call(pipeline, given, named):
            return usual(pipeline, *given, **named)
        return self._through(pipeline.transforms, given[0])

    def _random_apply(
        self, usual: Callable[..., Any], stage: Any, /, *given: Any, **named: Any
    ) -> Any:
        """The library draws, for a twin that has all of the stages as its only one."""
        if not (_is_usual_call(stage, given, named) and type(stage).__name__ == "RandomApply"):
            return usual(stage, *given, **named)
        twin = copy.copy(stage)
        vars(twin)["transforms"] = [partial(self._through, stage.transforms)]
        return usual(twin, *given)

    def _through(self, stages: Sequence[Any], value: Any) -> Any:
        if (key := tuple(map(id, stages))) not in self._plans:
            self._plans[key] = plan_of(stages), list(stages)
        for step in self._plans[key][0]:
            work = partial(self._run, step) if type(step) is _Run else step
            if self.seconds is None:
                value = work(value)
                continue
            began, before, value = thread_time(), self._timed, work(value)
            own = thread_time() - began - (self._timed - before)
            self._timed += own
            if work is step:
                self.seconds[name_of(step)] += own  # type: ignore[assignment]
        return value

    def _adjust(self, name: str, usual: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
        """One of torchvision's functions of an image and a factor."""
        keyword, move = colours.FUNCTIONS[name]
        is_stock = type(usual) is FunctionType and usual.__code__.co_varnames[1:2] == (keyword,)
        if len(given) != 2 or named or self._is_in_a_run or not (is_stock and on_the_main_thread()):
            return usual(*given, **named)
        image, factor = given
        if getattr(image, "mode", None) != "RGB":
            return usual(image, factor)
        return self._run(_Run([(partial(usual, **{keyword: factor}), move)], []), image)

    def _to_tensor(self, usual: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
        if len(given) != 1 or named or self._is_in_a_run or not on_the_main_thread():
            return usual(*given, **named)
        return self._run(_Run([], [(usual, ())]), given[0])

    def _method(
        self, name: str, usual: Callable[..., Any], image: Any, /, *given: Any, **named: Any
    ) -> Any:
        """One of an image's own."""
        arguments_of, move = _IMAGE_METHODS[name]
        if not self._is_in_a_run and (asked := arguments_of(*given, **named)):
            largest = max(math.prod(image.size), math.prod(asked.get("size", ())))
            if image.mode == "RGB" and largest >= LEAST_PIXELS and on_the_main_thread():
                return self._run(_Run([(partial(usual, **asked), move)], []), image)
        return usual(image, *given, **named)

    def _run(self, run: _Run, image: Any) -> Any:
        if not _has_kernels(image):
            return self._inside(_as_written, run.stages, image)
        if self.resize_is_cached and run.moves and run.moves[0][1] is _RESIZE:
            pixels.load(image)
            size = geometry.resized_size(run.moves[0][0], *image.size)
            if size and self.resize_is_cached(image, size):
                image, run = run.moves[0][0](image), run.after_the_first
        return self._inside(self._run_known, run, image)

    def _inside(self, work: Callable[..., Any], *arguments: object) -> Any:
        """Here the library's functions are its own, so that they can check the kernels."""
        was, self._is_in_a_run = self._is_in_a_run, True
        try:
            return work(*arguments)
        finally:
            self._is_in_a_run = was

    def _run_known(self, run: _Run, image: Any) -> Any:
        kind, stages = (image.mode, run.kind), run.stages
        if self.seconds is not None:
            self.known.update(dict.fromkeys(map(_name_of, stages)))
        if kind in self._failed or not stages or not kernels():
            return _as_written(stages, image)
        count = self._calls[kind] = self._calls[kind] + 1
        if count > FIRST_CHECKS and count % CHECK_EVERY:
            return _fused(run, image)
        return self._checked(run, image, kind)

    def _checked(self, run: _Run, image: Any, kind: object) -> Any:
        before = torch.get_rng_state(), random.getstate()
        try:
            ours = _bits_of(_fused(run, image))
        except Exception:
            raise_if_from_a_handler()
            ours = None
        torch.set_rng_state(before[0])
        random.setstate(before[1])
        expected = _as_written(run.stages, image)
        if ours != _bits_of(expected):
            log.debug("the kernels differ from %s, which now run as written", kind)
            self._failed.add(kind)
        return expected


def _is_usual_call(container: Any, given: tuple[Any, ...], named: dict[str, Any]) -> bool:
    stages = container.transforms
    has_stages = type(stages) in (list, tuple) and len(stages) > 0
    return has_stages and len(given) == 1 and not named and on_the_main_thread()


def _has_kernels(image: Any) -> bool:
    library = sys.modules.get("PIL.Image")
    is_image = library and isinstance(image, library.Image)
    if not (is_image and type(image).__module__.startswith("PIL.")):
        return False
    return image.mode in ("RGB", "L") and min(image.size) > 0 and pixels.work_here()


def _name_of(stage: Any) -> str:
    return stage.func.__qualname__ if type(stage) is partial else name_of(stage)


def _as_written(stages: Sequence[Any], value: Any) -> Any:
    for stage in stages:
        value = stage(value)
    return value


def _fused(run: _Run, image: Any) -> Any:
    picture = geometry.Picture(image)
    for stage, move in run.moves:
        if not move(stage, picture):
            picture.become(stage(picture.image()))
    # The strides of a tensor with a side of one could be any.
    table = run.ending and min(picture.size) > 1 and endings.table_for(run.ending, image.mode)
    if table:
        return table.applied_to(picture.array)
    return _as_written([stage for stage, _ in run.ending], picture.image())


def _bits_of(value: Any) -> object:
    """With the generators, as it has left them."""
    states = torch.get_rng_state().numpy().tobytes(), random.getstate()
    if not isinstance(value, torch.Tensor):
        return type(value), value.mode, value.size, value.info, value.tobytes(), states
    content = (
        value.as_subclass(torch.Tensor).contiguous().view(-1).view(torch.uint8).numpy().tobytes()
    )
    return type(value), value.dtype, value.shape, value.stride(), content, states
