"""`autotune run`."""

import contextlib
import os
import signal
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer
from typer import Argument, Option

from autotune.cli.options import (
    Html,
    Knobs,
    MemoryLimit,
    Output,
    Record,
    Space,
    Verbose,
    read_space,
)
from autotune.cli.output import (
    FAILED,
    check_outputs,
    note,
    save,
    show,
)
from autotune.errors import TuneError

if TYPE_CHECKING:
    from autotune.config import LoaderConfig


def run(
    command: Annotated[list[str], Argument(help="script.py and its arguments, or -- any command.")],
    output: Output = None,
    observe: Annotated[
        bool, Option("--observe", help="Change nothing; report how long it waits for data.")
    ] = False,
    config: Annotated[Path | None, Option(help="Apply this saved config; do not tune.")] = None,
    tune_only: Annotated[
        bool, Option("--tune-only", help="Stop the program once the answer is settled.")
    ] = False,
    space: Space = None,
    knobs: Knobs = None,
    memory_limit: MemoryLimit = None,
    html: Html = None,
    record: Record = None,
    verbose: Verbose = False,
) -> None:
    """Run an unmodified program, and tune its loaders while it trains."""
    from autotune.cli.observe import observe_program
    from autotune.live.launch import launch
    from autotune.live.run_directory import RunOptions
    from autotune.live.space import live_space
    from autotune.schema.arguments import parse_memory_limit

    if output or tune_only or html or record or memory_limit or space or knobs:
        if observe:
            raise TuneError(
                "--observe tunes and saves nothing, so it takes no other option than --config."
                " Leave it out to tune."
            )
        if config:
            raise TuneError(
                "--config applies settings without tuning, so it takes no other option than"
                " --observe."
            )
    check_outputs(output, html, record)
    searched = (
        live_space(read_space(space, knobs), "Search that with `autotune tune`.")
        if space or knobs
        else None
    )
    options = RunOptions(
        parse_memory_limit(memory_limit) or (searched.memory_limit if searched else None),
        _load_configs(config) if config else None,
        verbose,
        tune_only,
        searched,
    )
    if observe:
        _exit_with(observe_program(command, options))
    code, runs, is_reported_elsewhere = launch(command, options, meanwhile=_import_the_report)
    for name, one in runs.items():
        note(f"\n== {name}: {one.fingerprint.dataset} ==")
        show(one, stderr=True)
    if runs:
        try:
            save(runs, output, html, record)
        except TuneError as error:
            note(f"Error: {error}")
            code = code or FAILED
    elif is_reported_elsewhere:
        note("autotune: the report and the files of all ranks come from the node of rank 0.")
    elif not config:
        note("autotune: no DataLoader ran for long enough to be measured; nothing was saved.")
    _exit_with(code)


def _exit_with(code: int) -> NoReturn:
    if code < 0:  # end as the program did
        with contextlib.suppress(OSError):
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    raise typer.Exit(code)


def _load_configs(path: Path) -> dict[str, "LoaderConfig"]:
    from autotune.config import load_configs

    return load_configs(path)


def _import_the_report() -> None:
    for module in ("rich.console", "autotune.report.text"):
        import_module(module)
