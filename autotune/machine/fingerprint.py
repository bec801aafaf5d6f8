"""What a config was tuned for, and how another job differs from that."""

from dataclasses import replace

from autotune.machine.limits import total_memory, usable_cores
from autotune.machine.nvml import visible_gpu_name
from autotune.machine.ranks import ranks_on_node
from autotune.schema.records import Fingerprint
from autotune.schema.units import format_bytes

# Free memory and growing datasets drift a little without changing the best settings.
_TOLERANCE = {"memory_bytes": 0.1, "dataset_length": 0.1}


def take_fingerprint(loader: object = None, ranks_per_node: int | None = None) -> Fingerprint:
    """Of this machine, and of the loader if there is one. Reads no sample, and starts no GPU."""
    ranks = ranks_per_node or ranks_on_node()
    data = Fingerprint()
    if loader is not None:
        from autotune.loaders.describe import describe

        data = describe(loader)
    return replace(
        data,
        cores=usable_cores(ranks)[0],
        memory_bytes=total_memory() // ranks,
        gpu=visible_gpu_name() or "none",
        ranks=ranks,
    )


def differences(then: Fingerprint, now: Fingerprint) -> list[str]:
    """One phrase for each fact that both know and that differs."""
    phrases = []
    for name, old in vars(then).items():
        new = getattr(now, name)
        if old is None or new is None or old == new:
            continue
        if name not in _TOLERANCE or abs(new - old) > _TOLERANCE[name] * old:
            label = name.removesuffix("_bytes").replace("_", " ")
            phrases.append(f"{label} was {_show(name, old)}, now {_show(name, new)}")
    return phrases


def _show(name: str, value: object) -> str:
    if name == "memory_bytes" and isinstance(value, int):
        return format_bytes(value)
    if isinstance(value, tuple):
        return f"[{', '.join(value)}]"
    return f"{value:g}" if isinstance(value, float) else str(value)
