"""`autotune selftest`: a table to paste into a bug report."""

import platform
import time
import traceback
import warnings
from importlib import metadata
from typing import Annotated

import typer
from typer import Option

from autotune.cli.options import Text, Verbose
from autotune.cli.output import MISMATCH, note, users_output_on_stderr
from autotune.errors import TuneError
from autotune.schema.units import format_seconds, plural
from search_spaces.text import unknown_name


def selftest(
    device: Annotated[
        Text, Option(help="By default the current accelerator, else the CPU.")
    ] = None,
    only: Annotated[list[str] | None, Option(help="Run only this check. Repeatable.")] = None,
    verbose: Verbose = False,
) -> None:
    """Check the tuner against a stopwatch on this hardware. Exit with 1 on a mismatch."""
    import torch

    from autotune.loaders.describe import start_method
    from autotune.machine.device import open_device
    from autotune.machine.limits import read_limits
    from autotune.selftest.checks import CHECKS, Row

    if unknown := [name for name in only or () if name not in CHECKS]:
        raise TuneError(unknown_name("check", unknown[0], tuple(CHECKS)))
    opened, began, rows = open_device(device), time.monotonic(), {}
    warnings.filterwarnings("ignore", "This DataLoader will create")
    with users_output_on_stderr():
        for name in only or CHECKS:
            note(f"Checking {name} ...")
            try:
                rows[name] = CHECKS[name](opened.target)
            except Exception as error:
                note(traceback.format_exc())
                rows[name] = Row("MISMATCH", f"raised {type(error).__name__}", "see stderr")
    with opened.card_reader() as read_card:
        card = read_card()
    python = platform.python_version()
    print(f"loader-autotune {_version()}, torch {torch.__version__}, Python {python}")
    print(
        f"{platform.platform()}, {plural(read_limits().cores, 'core')}, workers by {start_method()}"
    )
    cudnn = f", cuDNN {torch.backends.cudnn.version()}" if opened.target.type == "cuda" else ""
    print(f"{card.name} ({opened.target}){cudnn}" if card else "No accelerator", end="\n\n")
    print(
        _table(
            [("Check", "Result", "The tuner says", "Observed"), *((n, *r) for n, r in rows.items())]
        )
    )
    print(f"\nIt took {format_seconds(time.monotonic() - began)}.")
    raise typer.Exit(MISMATCH if any(row.outcome == "MISMATCH" for row in rows.values()) else 0)


def _version() -> str:
    return next(
        (d.version for d in metadata.distributions(name="loader-autotune")), "(not installed)"
    )


def _table(rows: list[tuple[str, ...]]) -> str:
    """Markdown, which also reads well in a terminal."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, tuple("-" * width for width in widths))
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
