"""Whether a saved config still suits this machine and loader."""

from __future__ import annotations

from typing import Any

from autotune.config import LoaderConfig
from autotune.fingerprint import differences, take_fingerprint
from autotune.records import KNOBS
from autotune.units import format_rate

SLOWER = 0.8  # of the saved speed


def mismatches(config: LoaderConfig, target: Any, ranks_per_node: int | None) -> list[str]:
    loader = None
    if target is not None:
        from autotune.loaders.source import open_source

        source = open_source(target)
        loader = source.build(source.given.change(**config.kwargs()))
    if config.tuned_for is None:
        return []
    return differences(config.tuned_for, take_fingerprint(loader, ranks_per_node))


def measure(config: LoaderConfig, target: Any, **arguments: Any) -> tuple[str, bool]:
    """What timing it again showed, and whether it is about as fast as it was."""
    from autotune.api import tune
    from autotune.loaders.source import open_source

    pins = config.model_dump(include=set(KNOBS))
    fixed = open_source(target).fixed
    space = {
        knob: "keep" if value is None or knob in fixed else value for knob, value in pins.items()
    }
    now, then = tune(target, space=space, **arguments).samples_per_second, config.samples_per_second
    text = f"It measured {format_rate(now)} samples/s"
    if then is None:
        return f"{text}.", True
    return f"{text}, {now / then:.0%} of the saved {format_rate(then)}.", now >= SLOWER * then
