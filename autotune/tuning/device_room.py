"""Whether a batch size that the user has not chosen leaves room on the device."""

from collections.abc import Mapping

from autotune.schema.records import Failure
from autotune.schema.units import format_bytes

HEADROOM = 0.9  # of the device's memory, the most that a searched batch size may take


def too_tight(peak: int | None, capacity: int | None, verb: str = "reserved") -> Failure | None:
    if not peak or not capacity or peak <= HEADROOM * capacity:
        return None
    reason = f"the step {verb} {format_bytes(peak)} of {format_bytes(capacity)}: no headroom"
    return Failure("out-of-memory", reason)


def forecast_peak(size: int, peaks: Mapping[int, int]) -> int | None:
    """From the two largest smaller sizes. With one, all of its peak is taken to grow."""
    points = [(0, 0), *sorted(item for item in peaks.items() if item[0] < size)]
    if len(points) < 2:
        return None
    (smaller, low), (larger, high) = points[-2:]
    return high + max(0, high - low) * (size - larger) // (larger - smaller)
