"""A check stops before it opens a file for writing: it may be killed, and it runs beside others."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from autotune.checks.clearance import Clearance
from autotune.engine.stages import Layer, Stage
from autotune.process.messages import MessageFile
from autotune.schema.records import Failure, Finding, Settings
from autotune.state.file_events import before_any_write

Outcome = TypeVar("Outcome")


def without_writes(task: Callable[[MessageFile], Outcome]) -> Callable[[MessageFile], Outcome]:
    return partial(_run, task)


def _run(task: Callable[[MessageFile], Outcome], messages: MessageFile) -> Outcome:
    stop_before_writes(messages)
    return task(messages)


def stop_before_writes(messages: MessageFile) -> None:
    """In a child, or in a worker that it has spawned."""

    def stop(path: str) -> None:
        if not path.startswith(str(messages.scratch)):
            messages.open()
            messages.send(Failure("error", f"a read writes to {path}", cause="writes"))
            time.sleep(3600)  # an error could be caught. The supervisor ends this process.

    before_any_write(stop)


@dataclass
class StopBeforeWrites(Stage):
    layer = Layer.TIMING
    messages: MessageFile

    def start(self, worker: int, init: Callable[[], None]) -> None:
        stop_before_writes(self.messages)
        init()


def held_for_writes(evidence: str, given: Settings) -> Clearance:
    message = (
        f"{evidence}, so workers could race each other for a file, and cannot be checked. The"
        " worker count stays. Write under a name from `tempfile`, rename the file and do not read"
        " it back at once; or tune again once the files exist."
    )
    return Clearance(findings=[Finding("writes-files", message)], trusted={given.num_workers})
