"""CPU and memory limits from cgroup v1 and v2, over all ancestors. None where there is none."""

from collections.abc import Iterator
from pathlib import Path

from autotune.platform.signal_errors import raise_if_from_a_handler

ROOT = Path("/")
_UNLIMITED = 2**60
_MEMORY_FILES = (
    ("memory.max", "memory.current"),
    ("memory.high", "memory.current"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes"),
)


def cpu_quota() -> float | None:
    quotas = []
    for group in _groups("cpu"):
        words = _words(group / "cpu.max") or (
            _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        )
        if len(words) == 2 and all(word.isdecimal() for word in words):
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def memory() -> tuple[int, int] | None:
    """The smallest limit, and the least that is free under any."""
    totals, frees = [], []
    for group in _groups("memory"):
        words = _words(group / "memory.stat")
        stat = dict(zip(words[::2], map(int, words[1::2]), strict=False))
        # Usage counts the page cache, which the kernel gives back under pressure.
        cache = sum(
            stat.get(f"total_{name}", stat.get(name, 0))
            for name in ("inactive_file", "active_file")
        )
        for limit_file, usage_file in _MEMORY_FILES:
            limit = _number(group / limit_file)
            if limit is None:
                continue
            limit = min(limit, stat.get("hierarchical_memory_limit", limit))
            if limit < _UNLIMITED:
                used = max(0, (_number(group / usage_file) or 0) - cache)
                totals.append(limit)
                frees.append(max(0, limit - used))
    return (min(totals), min(frees)) if totals else None


def _groups(controller: str) -> Iterator[Path]:
    """This process's folders, up to the mount: a container may see its own group as the root."""
    for line in _words(ROOT / "proc/self/cgroup"):
        if line.count(":") < 2:
            continue
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        for mount in {controllers, controller if controllers else "unified"}:
            relative = Path(path.lstrip("/"))
            for folder in (relative, *relative.parents):
                yield ROOT / "sys/fs/cgroup" / mount / folder


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        raise_if_from_a_handler()
        return []


def _number(path: Path) -> int | None:
    words = _words(path)
    return int(words[0]) if words and words[0].isdecimal() else None
