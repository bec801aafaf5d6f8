"""A config in the vocabulary of the job that will use it."""

from __future__ import annotations

import json

from autotune.config import LoaderConfig

_TRAINING_ARGUMENTS = {
    "batch_size": "per_device_train_batch_size",
    "num_workers": "dataloader_num_workers",
    "prefetch_factor": "dataloader_prefetch_factor",
    "pin_memory": "dataloader_pin_memory",
    "persistent_workers": "dataloader_persistent_workers",
}


def export(config: LoaderConfig, style: str, prefix: str | None) -> tuple[str, list[str]]:
    """The text, and the knobs that this style has no word for."""
    knobs = config.kwargs()
    given = {knob: value for knob, value in knobs.items() if value is not None}
    left_out = ["threads"] if config.threads else []
    if style == "python":
        return "\n".join(_as_code(config)), []
    if style == "hf":
        known = [knob for knob in given if knob in _TRAINING_ARGUMENTS]
        text = " ".join(f"--{_TRAINING_ARGUMENTS[knob]} {given[knob]}" for knob in known)
        return text, [knob for knob in given if knob not in known] + left_out
    if style == "hydra":
        group = "data" if prefix is None else prefix.rstrip(".")
        keys = {knob: f"{group}.{knob}".lstrip(".") for knob in knobs}
        return " ".join(f"++{keys[k]}={json.dumps(v)}" for k, v in knobs.items()), left_out
    lines = [f"export {prefix or ''}{k.upper()}={json.dumps(v)}" for k, v in given.items()]
    lines += [f"export OMP_NUM_THREADS={config.threads}"] if config.threads else []
    return "\n".join(lines), []


def _as_code(config: LoaderConfig) -> list[str]:
    arguments = ", ".join(f"{knob}={value}" for knob, value in config.kwargs().items())
    threads = [f"torch.set_num_threads({config.threads})"] if config.threads else []
    return [f"loader_kwargs = dict({arguments})", *threads]
