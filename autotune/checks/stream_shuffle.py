"""Whether a stream shuffles all of its data before it takes a worker's share.

Each worker has a seed of its own, so their shares would overlap. The other checks give all workers
one seed, and cannot see that.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch.utils.data import DataLoader

from autotune.checks.clearance import Clearance
from autotune.checks.file_writes import stop_before_writes
from autotune.loaders import rng, torch_internals
from autotune.process.messages import MessageFile
from autotune.schema.records import Finding

Seat = tuple[int, int]  # a worker's id, and their number


class Draws(NamedTuple):
    """One global generator's state."""

    start: int
    first: int  # after the first sample, with all that `__iter__` draws before it
    second: int  # after the next, had that begun from the start too


def seats(workers: int) -> list[Seat]:
    return [(0, 1), (0, workers), (1, workers)]


def first_draws(messages: MessageFile, loader: DataLoader, seat: Seat) -> list[Draws]:
    """For a child."""
    torch.set_num_threads(1)
    stop_before_writes(messages)
    rng.seed_globals(seat[0])
    torch_internals.pose_as_worker(*seat, seat[0], loader.dataset)
    if loader.worker_init_fn:
        loader.worker_init_fn(seat[0])
    generators = rng.global_generators()
    hashes = [list(map(rng.state_hash, generators))]
    samples = None
    for _ in range(2):
        with rng.keeping_states(generators):
            next(samples := samples or iter(loader.dataset), None)
            hashes.append(list(map(rng.state_hash, generators)))
    return list(map(Draws, *hashes))


def judge_draws(alone: list[Draws], first: list[Draws], second: list[Draws]) -> Clearance:
    """In the order of `seats`. A shuffle of a share would draw less than one of the whole."""
    for one, own, other in zip(alone, first, second, strict=True):
        draws_up_front = own.first not in (own.start, own.second)
        if draws_up_front and own.first == one.first and own.first != other.first:
            message = (
                "This stream seems to shuffle before it splits its data, from a generator that each"
                " worker seeds in its own way, so workers would repeat samples and lose others."
                " Split first, or shuffle with a generator that has the same seed in all workers."
            )
            return Clearance(findings=[Finding("duplicated-samples", message)], max_workers=1)
    return Clearance()
