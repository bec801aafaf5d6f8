"""Phrases that findings, reports, progress and logs share."""

import re

from autotune.schema.records import Settings, Trial
from autotune.schema.units import format_rate, plural


def describe_settings(settings: Settings) -> str:
    words = [plural(settings.num_workers, "worker") if settings.num_workers else "no workers"]
    words += [f"prefetch {settings.prefetch_factor}"] if settings.num_workers else []
    words += [f"batch {settings.batch_size}"] if settings.batch_size else []
    words += ["pinned"] if settings.pin_memory else []
    words += ["cached"] if settings.caches else []
    words += [plural(settings.read_threads, "read thread")] if settings.read_threads else []
    words += ["batched reads"] if settings.batched_reads else []
    words += ["fast transforms"] if settings.fast_transforms else []
    return ", ".join(words)


def describe_trial(trial: Trial) -> str:
    """With every knob, for the log."""
    knobs = " ".join(f"{knob}={value}" for knob, value in vars(trial.settings).items())
    if timing := trial.timing:
        speed = f"{format_rate(timing.samples_per_second)} samples/s"
        return f"{trial.stage} trial, {knobs}: {speed} ± {timing.error:.0%}"
    return f"{trial.stage} trial, {knobs}: {trial.state}, {trial.failure and trial.failure.reason}"


def printable(text: str) -> str:
    """Names and messages from user code must not drive a terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", " ", text)
