"""Phrases that findings, reports and progress share."""

from __future__ import annotations

import re

from autotune.records import Settings
from autotune.units import plural


def describe_settings(settings: Settings) -> str:
    words = [plural(settings.num_workers, "worker") if settings.num_workers else "no workers"]
    words += [f"prefetch {settings.prefetch_factor}"] if settings.num_workers else []
    words += [f"batch {settings.batch_size}"] if settings.batch_size else []
    words += ["pinned"] if settings.pin_memory else []
    return ", ".join(words)


def printable(text: str) -> str:
    """Names and messages from user code must not drive a terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", " ", text)
