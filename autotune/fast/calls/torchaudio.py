"""torchaudio's decoding of a file, and its resampling of a whole decoded sound."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from autotune.fast.calls.answers import Answers, Packed
from autotune.fast.calls.tensors import packed_tensor, tensor_content, unpacked_tensor

_PARTS = frozenset({"frame_offset", "num_frames", "channels_first"})  # other arguments may warn
_BACKENDS = ("libtorchcodec", "libtorio", "libtorchaudio")


def load(answers: Answers, usual: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
    options = {name: value for name, value in named.items() if (name, value) != ("normalize", True)}
    is_file = 0 < len(given) <= 3 and isinstance(given[0], str | os.PathLike)
    sound = answers.answer(
        "torchaudio.load",
        answers.file(given[0]) if is_file and options.keys() <= _PARTS else None,
        _decoders(),
        partial(usual, *given, **named),
        _packed_sound,
        lambda array, note: (unpacked_tensor(array, note[0]), note[1]),
        variant=(given[1:], sorted(options.items())) if given[1:] or options else None,
    )
    answers.decoded.add(max(sound[0].shape))
    return sound


def _decoders() -> object:
    """It takes whichever is installed."""
    libraries = map(os.path.basename, torch.ops.loaded_libraries)
    return (
        [
            getattr(sys.modules.get(name), "__version__", None)
            for name in ("torchaudio", "torchcodec")
        ],
        sorted(name for name in libraries if name.startswith(_BACKENDS)),
    )


def _packed_sound(sound: tuple[Any, Any]) -> Packed | None:
    packed = packed_tensor(sound[0]) if type(sound[1]) is int else None
    return packed and (packed[0], (packed[1], sound[1]))


def resample(answers: Answers, usual: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
    variant = given[1:], list(named.items())
    return _resampled(
        answers, given[0] if given else None, variant, partial(usual, *given, **named)
    )


def forward(
    answers: Answers, usual: Callable[..., Any], stage: Any, /, *given: Any, **named: Any
) -> Any:
    """Of a `Resample`, which has no kernel where the rates are equal."""
    if not (given and (kernel := tensor_content(getattr(stage, "kernel", None)))):
        return usual(stage, *given, **named)
    variant = stage.orig_freq, stage.new_freq, stage.gcd, stage.width, kernel.identity
    return _resampled(answers, given[0], variant, partial(usual, stage, *given, **named))


def _resampled(answers: Answers, wave: Any, variant: object, call: Callable[[], Any]) -> Any:
    is_whole = type(wave) is torch.Tensor and wave.ndim and wave.shape[-1] in answers.decoded
    if not is_whole or torch.is_autocast_enabled("cpu"):
        return call()
    backends = torch.backends.cpu.get_cpu_capability(), torch.backends.mkldnn.enabled
    rounding = *backends, torch.get_num_threads(), str(torch.get_default_dtype())
    return answers.answer(
        "torchaudio's resampling",
        tensor_content(wave),
        (sys.modules["torchaudio"].__version__, str(torch.__version__), rounding),
        call,
        lambda result: None if result is wave else packed_tensor(result),
        unpacked_tensor,
        variant,
    )


CALLS = {
    "torchaudio:load": load,
    "torchaudio.functional:resample": resample,
    "torchaudio.transforms:Resample.forward": forward,
}
