"""Tells the user what a live tuner found: on stderr, or through `autotune run`."""

import os
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch.utils.data import DataLoader

from autotune.live.batch_size import batch_size_of
from autotune.live.checks import LiveChecks
from autotune.live.identity import identity_of, role_of
from autotune.live.rank_board import RankBoard
from autotune.live.run_directory import Checked, LoaderReport, RunDirectory
from autotune.loaders.torch_internals import has_stock_iterator
from autotune.machine.clock import Clock
from autotune.machine.device import device_in_use
from autotune.machine.ranks import is_lead_rank, node_name, process_group, this_rank
from autotune.schema.records import Finding, PooledResult, Program, RankResult, Run
from autotune.schema.units import format_rate
from autotune.schema.wording import describe_settings, printable

_loaders: Counter[str] = Counter()


def say(message: str) -> None:
    print(f"autotune: {printable(message)}", file=sys.stderr, flush=True)


class Publisher:
    """Keeps `autotune run` up to date about one loader. Without it, this does nothing."""

    def __init__(self, loader: DataLoader, dataset: str | None, clock: Clock) -> None:
        role, self._identity = role_of(loader), identity_of(loader)
        self._is_stock = has_stock_iterator(loader) and not hasattr(type(loader), "_autotune_base")
        self._batch_size = batch_size_of(loader)
        kind = f"{dataset}-{role.with_gradients}-{role.shuffled}"
        _loaders[kind] += 1
        self._role, self._loader = role, f"{kind}-{_loaders[kind]}"  # the same on every rank
        self._directory, self._file = RunDirectory.of_this_program(), f"{os.getpid()}-{id(self)}"
        self._board = None
        if self._directory and (group := process_group()):
            self._board = RankBoard(self._loader, group.get_world_size(), clock)
        self.report: LoaderReport | None = None

    def publish(
        self, run: Run, is_final: bool, checks: LiveChecks, why_untuned: str | None
    ) -> None:
        best = run.recommended
        before = run.yours.waiting if run.yours else None
        own = RankResult(
            this_rank(), node_name(), run.limits.cores, best.settings, best.waiting, before
        )
        profile = checks.profile
        checked = Checked(
            self._identity,
            self._is_stock,
            run.given.change(batch_size=self._batch_size, threads=torch.get_num_threads()),
            not device_in_use().why_no_pinning,
            checks.clearance,
            why_untuned,
            not profile.leaves_no_trace,
            profile.reads.parts,
            profile.epoch_hook,
            tuple(profile.effects.used_attributes),
        )
        self.report = LoaderReport(self._role, is_final, run, self._loader, own, checked)

    def update(self, program: Program, waiting: float | None, is_last: bool) -> None:
        """`waiting` is over the whole training, which unlike a trial is the same on all ranks."""
        if not (self.report and self._directory):
            return
        own = self.report.own if waiting is None else replace(self.report.own, waiting=waiting)
        if self._board and not is_last:
            self._board.post(own)
        ranks = self._board.results(afresh=is_last) if self._board and not own.rank else ()
        run = replace(self.report.run, program=program, ranks=ranks)
        self._directory.write(self._file, replace(self.report, run=run, own=own))

    def withdraw(self) -> None:
        self.report = None
        if self._directory:
            self._directory.withdraw(self._file)


def announce(in_use: PooledResult, is_filling: bool, urgent: Iterable[Finding]) -> None:
    """`urgent` are the findings that are worth a line in the log of a training."""
    if is_lead_rank() and not RunDirectory.of_this_program():
        speed = f"{format_rate(in_use.samples_per_second)} samples/s, waiting {in_use.waiting:.0%}"
        when = ", while the cache fills" if is_filling else ""
        say(f"settled on {describe_settings(in_use.settings)}: {speed}{when}")
        for finding in urgent:
            say(f"{finding.code}: {finding.message}")
