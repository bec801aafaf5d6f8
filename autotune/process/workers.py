"""Stopping a DataLoader's workers promptly."""

import threading
from contextlib import suppress

import psutil

from autotune.loaders import torch_internals
from autotune.process.cleanup import kill_between_files
from autotune.process.reader_slots import freeing_reader_slots


def worker_pids(iterator: object) -> list[int]:
    return [worker.pid for worker in torch_internals.workers_of(iterator) if worker.pid]


def stop_workers(iterator: object, patience: float) -> None:
    """torch would wait five seconds for each busy worker, and raise when one is killed."""
    workers = torch_internals.workers_of(iterator)
    if not workers:
        return
    torch_internals.ignore_worker_deaths(iterator)

    def kill() -> None:
        for worker in workers:
            with suppress(ValueError, OSError, psutil.Error):
                if worker.is_alive():
                    kill_between_files(psutil.Process(worker.pid))

    # Never at once: a worker killed while it holds the shutdown event's lock would block torch.
    timer = threading.Timer(max(patience, 0.01), kill)
    timer.start()
    with freeing_reader_slots(worker_pids(iterator)):
        try:
            torch_internals.shut_down_workers(iterator)
        finally:
            timer.cancel()
            kill()
