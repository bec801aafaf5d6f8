"""Now and then, compares an added worker's batch with a fresh read of the same samples.

It is a second line, for a change in a service or in the globals of a library.
"""

import os
import time
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection

import torch
from torch.utils.data import DataLoader

from autotune.engine.stages import WorkerStart, through
from autotune.live.watch import Diverged, changed_by_loop
from autotune.live.worker_side import Request
from autotune.loaders import torch_internals
from autotune.loaders.batches import Digest, digest
from autotune.machine.clock import Clock
from autotune.process.isolation import silence_output
from autotune.process.quarantine import Quarantine
from autotune.process.quiet_context import QuietContext
from autotune.process.reader_slots import free_reader_slots, lock_files
from autotune.search.policy import SearchPolicy

FRESH_READS = 2  # what differs between them, such as unseeded noise, is not compared
STRIKES = 2  # audits in a row: noise that is rare can spare both fresh reads


class Auditor:
    """For one loader. The loop never waits for an audit."""

    def __init__(self, policy: SearchPolicy, clock: Clock) -> None:
        self._policy, self._clock = policy, clock
        self._due, self._began, self._strikes = clock.now() + policy.audit_seconds, 0.0, 0
        self._readers: list[tuple[object, Connection]] = []  # a process ends when it is dropped
        self._fresh: list[Digest] = []
        self._delivered: Digest = {}

    def is_due(self) -> bool:
        """Raises if audits have shown that workers' batches are stale."""
        now = self._clock.now()
        if self._readers:
            self._collect(now)
        return not self._readers and now >= self._due

    def start(
        self,
        loader: DataLoader,
        setup: WorkerStart,
        request: Request,
        seat: tuple[int, int],
        batch: object,
    ) -> None:
        """`seat` is the id of the worker that read `batch`, and the number of workers."""
        self._began, self._delivered, self._fresh = self._clock.now(), digest(batch), []
        for _ in range(FRESH_READS):
            context = QuietContext(Quarantine())
            receiver, sender = Pipe(duplex=False)
            arguments = (loader, setup, request, seat, sender)
            process = context.Process(target=_read_afresh, args=arguments, daemon=True)
            process.start()
            sender.close()
            self._readers.append((process, receiver))
        self._cost = self._clock.now() - self._began

    def cancel(self) -> None:
        self._readers = []

    def _collect(self, now: float) -> None:
        is_late = now > self._began + 6 * self._policy.audit_seconds
        if not is_late and not all(pipe.poll() for _, pipe in self._readers):
            return
        locks: set[str] = set()
        for _, pipe in self._readers:
            with suppress(EOFError):  # the read failed, which a worker's will show
                if pipe.poll():
                    parts, cpu, held = pipe.recv()
                    self._fresh.append(parts)
                    self._cost, locks = self._cost + cpu, locks | held
        self._readers = []
        free_reader_slots(locks)
        self._due = now + max(self._policy.audit_seconds, self._cost / self._policy.audit_cost)
        stale = len(self._fresh) == FRESH_READS and any(
            len({fresh.get(part) for fresh in self._fresh}) == 1
            and own != self._fresh[0].get(part, own)
            for part, own in self._delivered.items()
        )
        self._strikes, self._due = (self._strikes + 1, now) if stale else (0, self._due)
        if self._strikes >= STRIKES:
            clearance = changed_by_loop(["something outside the dataset's attributes"]).clearance
            error = Diverged(
                "a worker's batch differed from a fresh read of its samples", clearance
            )
            error.has_a_known_cause = False
            raise error


def _read_afresh(
    loader: DataLoader,
    setup: WorkerStart,
    request: Request,
    seat: tuple[int, int],
    sender: Connection,
) -> None:
    torch.set_num_threads(1)
    silence_output()
    with suppress(Exception):
        torch_internals.pose_as_worker(*seat, torch.initial_seed(), loader.dataset)
        setup(seat[0])
        reads = torch_internals.fetcher_of(loader)
        parts = digest(through(setup.stages, reads, request, reads.fetch).batch)  # type: ignore[attr-defined]
        sender.send((parts, time.process_time(), lock_files([os.getpid()])))
