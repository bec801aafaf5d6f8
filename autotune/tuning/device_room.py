"""Whether a batch size that the user has not chosen leaves room on the device."""

from autotune.schema.records import Failure
from autotune.schema.units import format_bytes

HEADROOM = 0.9  # of the device's memory, the most that a searched batch size may take


def too_tight(peak: int | None, capacity: int | None) -> Failure | None:
    if not peak or not capacity or peak <= HEADROOM * capacity:
        return None
    reason = f"the step reserved {format_bytes(peak)} of {format_bytes(capacity)}: no headroom"
    return Failure("out-of-memory", reason)
