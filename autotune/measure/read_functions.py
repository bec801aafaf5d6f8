"""Which functions the reading of a sample spends its time in, by a sampling profiler."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from pyinstrument import Profiler
from pyinstrument.frame import Frame

from autotune.loaders.reachable import is_users_file

INTERVAL = 5e-4  # seconds between two looks at the stack
_ENTRIES = ("__getitem__", "__getitems__", "__iter__", "__next__")
_OURS = str(Path(__file__).parents[1] / "_")[:-1]


def time_by_function(read: Callable[[], object], left_out: str) -> dict[str | None, float]:
    """Seconds by the innermost function of the user's own, or else by what the dataset called.
    None stands for the dataset's own lines. Calls of the function `left_out` are not counted."""
    with Profiler(INTERVAL, async_mode="disabled") as profiler:
        read()
    seconds: dict[str | None, float] = defaultdict(float)

    def visit(frame: Frame, name: str | None, in_dataset: bool) -> None:
        file = frame.file_path or ""
        if frame.function == left_out:
            return
        if frame.function in _ENTRIES and (name is None or is_users_file(file)):
            name, in_dataset = None, True
        elif in_dataset and not (frame.function.startswith(("<", "[")) or file.startswith(_OURS)):
            if name is None or is_users_file(file):
                name = _name_of(frame)
        if in_dataset:
            seconds[name] += frame.time - sum(child.time for child in frame.children)
        for child in frame.children:
            visit(child, name, in_dataset)

    if profiler.last_session and (root := profiler.last_session.root_frame(trim_stem=False)):
        for own in _calls_of(time_by_function.__name__, root):
            visit(own, None, False)
    return seconds


def _calls_of(function: str, frame: Frame) -> list[Frame]:
    """The frames above them are the program's own loop, which has iterators too."""
    if frame.function == function:
        return [frame]
    return [call for child in frame.children for call in _calls_of(function, child)]


def _name_of(frame: Frame) -> str:
    if frame.class_name and frame.function in ("__call__", "forward"):
        return frame.class_name
    return f"{frame.class_name}.{frame.function}" if frame.class_name else frame.function
