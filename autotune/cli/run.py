"""`autotune run`."""

import contextlib
import gc
import os
import signal
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer
from typer import Argument, Option

from autotune.cli.options import (
    Html,
    Keep,
    Knobs,
    MemoryLimit,
    Output,
    Record,
    Space,
    StaticData,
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

SEARCH_SECONDS = 120


def run(
    command: Annotated[list[str], Argument(help="script.py and its arguments, or -- any command.")],
    output: Output = None,
    observe: Annotated[
        bool, Option("--observe", help="Change nothing; report how long it waits for data.")
    ] = False,
    config: Annotated[Path | None, Option(help="Apply this saved config; do not tune.")] = None,
    tune_only: Annotated[
        bool, Option("--tune-only", help="Treat the run as disposable, and stop it once tuned.")
    ] = False,
    space: Space = None,
    knobs: Knobs = None,
    time_budget: Annotated[
        str | None, Option(help="For the trials of a search that restarts the program: 90, or 2m.")
    ] = None,
    memory_limit: MemoryLimit = None,
    static_data: StaticData = False,
    keep: Keep = None,
    exact: Annotated[
        bool, Option("--exact", help="Give plain Python's results, random draws included.")
    ] = False,
    html: Html = None,
    record: Record = None,
    verbose: Verbose = False,
) -> None:
    """Run an unmodified program, and tune its loaders while it trains."""
    from autotune.cli.observe import observe_program
    from autotune.cli.search import tune_and_search
    from autotune.launcher.launch import launch
    from autotune.live.run_directory import RunOptions
    from autotune.live.space import live_space, opened_in
    from autotune.schema.arguments import parse_memory_limit, parse_seconds

    if output or tune_only or html or record or memory_limit or space or knobs or time_budget:
        if observe:
            raise TuneError(
                "--observe tunes and saves nothing, so it takes no other option than --config."
                " Leave it out to tune."
            )
        if config:
            raise TuneError(
                "--config applies settings without tuning, so it takes no other option than"
                " --observe, --exact, --keep and --static-data."
            )
    if observe and not config and (keep or static_data):
        raise TuneError("--observe caches nothing. Leave it out to use --keep or --static-data.")
    check_outputs(output, html, record)
    searched = (
        read_space(space, knobs, static_data, keep)
        if space or knobs or static_data or keep
        else None
    )
    if searched and not tune_only:
        live_space(searched, "Add --tune-only, which treats this run as disposable.")
    restarts = bool(searched and opened_in(searched))
    if time_budget and not restarts:
        raise TuneError(
            "--time-budget is for a search of batch_size, threads or persistent_workers, such as"
            " --tune-only --set batch_size=auto. Leave it out."
        )
    budget = parse_seconds(time_budget or SEARCH_SECONDS, "--time-budget")
    options = RunOptions(
        parse_memory_limit(memory_limit) or (searched.memory_limit if searched else None),
        _load_configs(config) if config else None,
        verbose,
        tune_only,
        searched,
        exact=exact,
        is_saved=bool(output or html or record or tune_only),
    )
    if observe:
        _exit_with(observe_program(command, options))
    if tune_only:
        fate = "started several times and ended early" if restarts else "ended early"
        note(
            f"autotune: this run is disposable: the program will be {fate}. Its own side effects,"
            " such as checkpoints and logs, will happen."
        )
    if restarts:
        outcome = tune_and_search(command, options, budget, _import_the_report)
    else:
        outcome = launch(command, options, _import_the_report)
    code, runs = outcome.code, outcome.runs
    for name, one in runs.items():
        note(f"\n== {name}: {one.fingerprint.dataset} ==")
        show(one, stderr=True)
    if runs:
        try:
            save(runs, output, html, record)
        except TuneError as error:
            note(f"Error: {error}")
            code = code or FAILED
    elif outcome.is_reported_elsewhere:
        note("autotune: the report and the files of all ranks come from the node of rank 0.")
    elif restarts and code:
        note("autotune: the search did not finish; nothing was saved.")
    elif not config:
        since = " since it went back to your settings" * outcome.was_withdrawn
        note(
            f"autotune: no DataLoader ran for long enough to be measured{since}; nothing was saved."
        )
    _exit_with(code)


def _exit_with(code: int) -> NoReturn:
    if code < 0:  # end as the program did
        with contextlib.suppress(OSError):
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    gc.freeze()  # or Python's last collections would add a tenth of a second to the job
    raise typer.Exit(code)


def _load_configs(path: Path) -> dict[str, "LoaderConfig"]:
    from autotune.config import load_configs, space_of

    configs = load_configs(path)
    for config in configs.values():
        space_of(config)  # its folders must suit this machine
    return configs


def _import_the_report() -> None:
    for module in ("rich.console", "autotune.report.text"):
        import_module(module)
