"""Tells the user what a live tuner found: on stderr, or through `autotune run`."""

import os
import sys
from collections.abc import Iterable

from autotune.live.run_directory import LoaderReport, RunDirectory
from autotune.machine.ranks import is_lead_rank
from autotune.schema.records import Finding, PooledResult
from autotune.schema.units import format_rate
from autotune.schema.wording import describe_settings, printable


def say(message: str) -> None:
    print(f"autotune: {printable(message)}", file=sys.stderr, flush=True)


def publish(loader_id: int, report: LoaderReport) -> None:
    if is_lead_rank() and (directory := RunDirectory.of_this_program()):
        directory.write(f"{os.getpid()}-{loader_id}", report)


def withdraw(loader_id: int) -> None:
    if directory := RunDirectory.of_this_program():
        directory.remove(f"{os.getpid()}-{loader_id}")


def announce(in_use: PooledResult, urgent: Iterable[Finding]) -> None:
    """`urgent` are the findings that are worth a line in the log of a training."""
    if is_lead_rank() and not RunDirectory.of_this_program():
        speed = f"{format_rate(in_use.samples_per_second)} samples/s, waiting {in_use.waiting:.0%}"
        say(f"settled on {describe_settings(in_use.settings)}: {speed}")
        for finding in urgent:
            say(f"{finding.code}: {finding.message}")
