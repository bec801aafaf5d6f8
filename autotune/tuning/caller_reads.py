"""Whether a loader that works in no child may be read in the caller."""

import threading
from contextlib import suppress

from autotune.checks.preflight import Preflight
from autotune.errors import TuneError
from autotune.loaders.source import Source
from autotune.process.stand_ins import Use


def refuse_unless_requests(used: set[Use], source: Source) -> None:
    """Asking for a sample by its index uses nothing up, if the whole reply is read."""
    if "pipe" in used or source.stream or source.given.num_workers == 1:
        raise TuneError(
            "This loader reads from a pipe or a connection that is already open, so trials would"
            " use up its data or leave a reply half read. Nothing was read. Keep its settings, or"
            " open it on the first read in each process."
        )


def hangs_here_too(preflight: Preflight) -> bool:
    """Tried on a thread that can be left behind."""
    dataset, plan = preflight.source.inner.dataset, preflight.plan

    def read() -> None:
        with suppress(Exception):  # as from a handle that is bound to its thread
            dataset[next(plan.indices())] if plan else next(iter(dataset))

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    reader.join(preflight.patience(0))
    return reader.is_alive()
