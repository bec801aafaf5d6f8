"""Runs a program to its end, or until it is tuned, and collects what its loaders found."""

import subprocess
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from autotune.diagnosis.slow_ranks import about_ranks
from autotune.launcher.program import StartedProgram, started
from autotune.live.run_directory import LoaderReport, Role, RunOptions
from autotune.schema.records import Run


class Outcome(NamedTuple):
    code: int  # negative for a signal
    runs: dict[str, Run]  # of each loader, by name
    is_reported_elsewhere: bool = False  # ranks were measured, and rank 0 was not among them
    training_reports: Sequence[LoaderReport] = ()  # of each rank on this node
    signals: Sequence[int] = ()  # that were sent to the job
    seconds: float = 0.0  # until it ended or was stopped
    was_withdrawn: bool = False  # a report


def launch(command: Sequence[str], options: RunOptions, meanwhile: Callable[[], None]) -> Outcome:
    """`meanwhile` is called once the program runs, which then need not wait for it."""
    with started(command, options, "hook") as program:
        meanwhile()
        code = _stop_once_settled(program) if options.is_disposable else program.process.wait()
        reports, seconds = program.directory.reports(), program.seconds
        runs = _named(reports, 0.0 if options.is_disposable else seconds)
        first = next((report.loader for report in reports if not report.own.rank), None)
        training = [report for report in reports if report.loader == first]
        is_elsewhere, was_withdrawn = bool(reports) and not runs, program.directory.has_withdrawn()
        return Outcome(code, runs, is_elsewhere, training, program.signals, seconds, was_withdrawn)


def _is_settled(reports: list[LoaderReport]) -> bool:
    """The training loader of every rank here. Only rank 0's launcher ends a job."""
    first = next((report for report in reports if not report.own.rank), None)
    if not (first and first.role.with_gradients):
        return False
    return all(report.settled for report in reports if report.loader == first.loader)


def _stop_once_settled(program: StartedProgram) -> int:
    while not _is_settled(program.directory.reports()):
        with suppress(subprocess.TimeoutExpired):
            return program.process.wait(0.2)
    program.stop()
    return 0


def loader_names(roles: Sequence[Role]) -> list[str]:
    """The training loader comes first. Another that is shuffled, with gradients on, trains too."""
    names, counts = list[str](), Counter[str]()
    for role in roles:
        kind = "train" if not names or (role.with_gradients and role.shuffled) else "eval"
        counts[kind] += 1
        names.append(kind if counts[kind] == 1 else f"{kind}-{counts[kind]}")
    return names


def _named(reports: list[LoaderReport], seconds: float) -> dict[str, Run]:
    """`seconds` are the whole program's, or 0 for one that was cut short."""
    runs, leading = {}, [report for report in reports if not report.own.rank]
    for name, report in zip(loader_names([one.role for one in leading]), leading, strict=True):
        program = report.run.program and replace(report.run.program, seconds=seconds)
        runs[name] = replace(_with_all_ranks(report, reports), program=program)
    return runs


def _with_all_ranks(first: LoaderReport, reports: list[LoaderReport]) -> Run:
    """Those of this node have reported here, and the others to rank 0."""
    here = [report.own for report in reports if report.loader == first.loader]
    by_rank = {one.rank: one for one in (*first.run.ranks, *here)}
    ranks = tuple(by_rank[rank] for rank in sorted(by_rank)) if len(by_rank) > 1 else ()
    findings = (*first.run.findings, *about_ranks(ranks))
    return replace(first.run, ranks=ranks, world_size=len(by_rank), findings=findings)
