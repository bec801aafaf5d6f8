"""Tells the user what a live tuner found: on stderr, or through `autotune run`."""

import os
import sys
from collections.abc import Iterable

from autotune.live.run_directory import LoaderReport, RunDirectory
from autotune.machine.ranks import is_lead_rank
from autotune.schema.records import Finding
from autotune.schema.units import format_rate
from autotune.schema.wording import describe_settings, printable


def say(message: str) -> None:
    print(f"autotune: {printable(message)}", file=sys.stderr, flush=True)


def publish(loader_id: int, report: LoaderReport, urgent: Iterable[Finding]) -> None:
    """`urgent` are the findings that are worth a line in the log of a training."""
    if not is_lead_rank():
        return
    if directory := RunDirectory.of_this_program():
        directory.write(f"{os.getpid()}-{loader_id}", report)
    elif report.settled:
        best = report.run.recommended
        speed = f"{format_rate(best.samples_per_second)} samples/s, waiting {best.waiting:.0%}"
        say(f"settled on {describe_settings(best.settings)}: {speed}")
        for finding in urgent:
            say(f"{finding.code}: {finding.message}")
