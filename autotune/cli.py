"""The `autotune` command. Each subcommand imports what it needs, so that `--help` is quick."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from autotune.errors import TuneError

app = typer.Typer(
    help="Find the best PyTorch DataLoader settings by timing your real loader.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

MISMATCH, FAILED, INTERRUPTED = 1, 2, 130
Style = Enum("Style", {name: name for name in ("python", "hf", "hydra", "env")})  # type: ignore[misc]
Text = str | None
Step = Annotated[Text, Option(help="The training step: file.py:step, or 'file.py:make_step()'.")]
StepTime = Annotated[Text, Option(help="In place of --step, how long one takes: 0.05, or 50ms.")]
Output = Annotated[Path | None, Option("--output", "-o", help="Save the config to this file.")]
Html = Annotated[Path | None, Option(help="Write the report, with plots, to this file.")]
Record = Annotated[Path | None, Option(help="Save the whole run, for `autotune report`.")]
Json = Annotated[bool, Option("--json", help="Print the report as JSON.")]
Markdown = Annotated[bool, Option("--markdown", help="Print the report as Markdown.")]
MemoryLimit = Annotated[Text, Option(help="The host memory that loading may add, like 8GiB.")]
Ranks = Annotated[int | None, Option(min=1, help="For a job with this many ranks on each node.")]
Name = Annotated[Text, Option(help="Which loader's config. By default the training loader's.")]
ConfigFile = Annotated[Path, Argument(help="A saved config, or a saved run.")]
_TARGET_HELP = "A DataLoader, Dataset or factory: file.py:name, module:name or 'file.py:name(...)'."


@app.command()
def tune(
    target: Annotated[str, Argument(help=_TARGET_HELP)],
    step: Step = None,
    step_time: StepTime = None,
    space: Annotated[
        Text, Option(help="A TOML file, or a preset: default, full, inference, low-memory.")
    ] = None,
    knobs: Annotated[
        list[str] | None,
        Option("--set", help="One knob of the space: batch_size=auto, =64, =32,64 or =16..256."),
    ] = None,
    time_budget: Annotated[str, Option(help="The longest to tune for: 90, or 2m.")] = "120",
    memory_limit: MemoryLimit = None,
    device: Annotated[Text, Option(help="Where batches go, like cuda:0.")] = None,
    run_step: Annotated[str, Option(help="Where the step runs: auto, child or here.")] = "auto",
    ranks_per_node: Ranks = None,
    cache: Annotated[Path | None, Option(help="A folder of results to reuse.")] = None,
    cache_key: Annotated[Text, Option(help="Tells apart jobs that look alike.")] = None,
    seed: Annotated[int, Option(help="Seeds the trials.")] = 0,
    output: Output = None,
    html: Html = None,
    record: Record = None,
    json: Json = False,
    markdown: Markdown = False,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Show no progress.")] = False,
) -> None:
    """Time a loader under several settings, and recommend the best."""
    _check_outputs(output, html, record)
    searched = _space(space, knobs or [])
    try:
        with _users_output_on_stderr():
            source, step_function = _resolve(target), _resolve(step)
            from autotune import api

            result = api.tune(
                source,
                step_function,
                step_time=step_time,
                space=searched,
                time_budget=time_budget,
                memory_limit=memory_limit,
                device=device,
                run_step=run_step,  # type: ignore[arg-type]
                ranks_per_node=ranks_per_node,
                cache=cache,
                cache_key=cache_key,
                seed=seed,
                progress=False if quiet else None,
            )
    except KeyboardInterrupt as interrupt:
        so_far = getattr(interrupt, "result", None)
        _note(f"Interrupted; nothing was saved. {'So far:' if so_far else 'No trial finished.'}")
        if so_far:
            _show(so_far._run, json, markdown)
        raise typer.Exit(INTERRUPTED) from None
    from autotune.machine.ranks import is_lead_rank

    if is_lead_rank():
        _show(result._run, json, markdown)
        _save({"train": result._run}, output, html, record)


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[list[str], Argument(help="script.py and its arguments, or -- any command.")],
    output: Output = None,
    config: Annotated[Path | None, Option(help="Apply this saved config; do not tune.")] = None,
    tune_only: Annotated[
        bool, Option("--tune-only", help="Stop the program once the answer is settled.")
    ] = False,
    memory_limit: MemoryLimit = None,
    html: Html = None,
    record: Record = None,
) -> None:
    """Run an unmodified program, and tune its loaders while it trains."""
    from autotune.arguments import parse_memory_limit
    from autotune.config import load_configs
    from autotune.live.launch import launch
    from autotune.live.mailbox import Orders

    if config and (output or tune_only or html or record or memory_limit):
        raise TuneError("--config applies settings without tuning, so it takes no other option.")
    _check_outputs(output, html, record)
    orders = Orders(parse_memory_limit(memory_limit), load_configs(config) if config else None)
    code, runs = launch(command, orders, tune_only)
    for name, one in runs.items():
        _note(f"\n== {name}: {one.fingerprint.dataset} ==")
        _show(one, stderr=True)
    if runs:
        try:
            _save(runs, output, html, record)
        except TuneError as error:
            _note(f"Error: {error}")
            code = code or FAILED
    elif not config:
        _note("autotune: no DataLoader ran for long enough to be measured; nothing was saved.")
    if code < 0:  # end as the program did
        with contextlib.suppress(OSError):
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    raise typer.Exit(code)


@app.command()
def report(
    file: Annotated[Path, Argument(help="A run, from --record or Result.save.")],
    html: Html = None,
    json: Json = False,
    markdown: Markdown = False,
) -> None:
    """Show the report of a saved run."""
    from autotune.result import load_run

    _check_outputs(html, reading=file)
    saved = load_run(file)
    _show(saved, json, markdown)
    _save({"train": saved}, None, html, None)


@app.command()
def check(
    file: ConfigFile,
    target: Annotated[Text, Argument(help=_TARGET_HELP)] = None,
    measure: Annotated[bool, Option("--measure", help="Time the config again.")] = False,
    step: Step = None,
    step_time: StepTime = None,
    name: Name = None,
    ranks_per_node: Ranks = None,
) -> None:
    """Exit with 0 if a config still suits this machine and loader, and with 1 if not."""
    from autotune import check as checks
    from autotune.config import load

    saved = load(file, name)
    if measure and not target:
        raise TuneError("--measure needs the loader: autotune check FILE file.py:loader --measure")
    with _users_output_on_stderr():
        source = _resolve(target)
        changed = checks.mismatches(saved, source, ranks_per_node)
        timing, is_fast = "", True
        if measure:
            arguments = {"step_time": step_time, "ranks_per_node": ranks_per_node}
            timing, is_fast = checks.measure(saved, source, step=_resolve(step), **arguments)
    if changed:
        print(f"{file} was tuned for another job: {'; '.join(changed)}. Tune again.")
    elif saved.tuned_for:
        print(f"{file} matches this machine{' and loader' if target else ''}.")
    else:
        print(f"{file} is valid, but does not say what it was tuned for.")
    if timing:
        print(timing if is_fast else f"{timing} Tune again.")
    raise typer.Exit(MISMATCH if changed or not is_fast else 0)


@app.command()
def export(
    file: ConfigFile,
    style: Annotated[Style, Option("--format", help="The job's vocabulary.")] = "python",  # type: ignore[assignment]
    name: Name = None,
    prefix: Annotated[Text, Option(help="The Hydra group (data), or a prefix for env.")] = None,
) -> None:
    """Print a config as code, Trainer flags, Hydra overrides or variables."""
    from autotune.config import load
    from autotune.export import export as translate

    text, left_out = translate(load(file, name), style.value, prefix)
    print(text)
    if left_out:
        _note(f"This format has no word for {', '.join(left_out)}: set that yourself.")


def _resolve(target: str | None) -> Any:
    from autotune.targets import resolve

    if target is None:
        return None
    arguments, sys.argv[1:] = sys.argv[1:], []  # a script may parse its own as it is imported
    try:
        value = resolve(target)
    finally:
        sys.argv[1:] = arguments
    if value is None:
        raise TuneError(f"{target} is None. If it calls a function, does that return its result?")
    return value


def _space(space: str | None, knobs: list[str]) -> Any:
    from autotune.arguments import parse_space

    changes: dict[str, Any] = {}
    for knob in knobs:
        name, equals, value = knob.partition("=")
        if not equals:
            raise TuneError(f"--set takes knob=value, like batch_size=auto, not {knob!r}.")
        low, dots, high = value.partition("..")
        listed = value.split(",") if "," in value else value
        changes[name.strip().replace("-", "_")] = {"min": low, "max": high} if dots else listed
    return parse_space({**dict(parse_space(space)), **changes})


def _check_outputs(*paths: Path | None, reading: Path | None = None) -> None:
    from autotune.storage import check_writable

    seen = {reading.resolve()} if reading else set()
    for path in filter(None, paths):
        check_writable(path)
        if path.resolve() in seen:
            raise TuneError(f"{path} is named twice. Give each output a file of its own.")
        seen.add(path.resolve())


def _show(run: Any, json: bool = False, markdown: bool = False, stderr: bool = False) -> None:
    from rich.console import Console

    from autotune.report import text

    if json or markdown:
        print(text.json_report(run) if json else text.markdown(run))
    else:
        plain = {"color_system": None} if os.environ.get("NO_COLOR") else {}
        Console(stderr=stderr, soft_wrap=True, **plain).print(text.styled_text(run))  # type: ignore[arg-type]


def _save(
    runs: dict[str, Any], output: Path | None, html: Path | None, record: Path | None
) -> None:
    """The config holds every loader; the report and the record are the training loader's."""
    from autotune import config, result, storage

    first = next(iter(runs.values()))
    if output:
        config.save_configs(output, {name: config.config_of(run) for name, run in runs.items()})
    if record:
        storage.write_text(record, result.run_as_json(first))
    if html:
        from autotune.report.html import page

        storage.write_text(html, page(first))
    if saved := [str(path) for path in (output, record, html) if path]:
        _note(f"Saved {', '.join(saved)}.")


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@contextlib.contextmanager
def _users_output_on_stderr() -> Iterator[None]:
    """Stdout is the report's alone, also against C code and workers."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)


def main() -> None:
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")
    try:
        app(prog_name="autotune")
    except TuneError as error:
        from autotune.report.wording import printable

        _note(f"Error: {printable(str(error))}")
        sys.exit(FAILED)
