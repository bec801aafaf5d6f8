"""`autotune check`: whether a saved config still suits this machine and loader."""

from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from autotune.cli.options import TARGET_HELP, ConfigFile, Name, Ranks, Step, StepTime, Text, Verbose
from autotune.cli.output import MISMATCH, users_output_on_stderr
from autotune.cli.targets import resolve
from autotune.errors import TuneError
from autotune.schema.units import format_rate
from autotune.schema.wording import printable
from search_spaces.knobs import KNOBS

if TYPE_CHECKING:
    from autotune.config import LoaderConfig

SLOWER = 0.8  # of the saved speed


def check(
    file: ConfigFile,
    target: Annotated[Text, Argument(help=TARGET_HELP)] = None,
    measure: Annotated[bool, Option("--measure", help="Time the config again.")] = False,
    step: Step = None,
    step_time: StepTime = None,
    name: Name = None,
    ranks_per_node: Ranks = None,
    verbose: Verbose = False,
) -> None:
    """Exit with 0 if a config still suits this machine and loader, and with 1 if not."""
    from autotune.config import load

    saved = load(file, name)
    if measure and not target:
        raise TuneError("--measure needs the loader: autotune check FILE file.py:loader --measure")
    with users_output_on_stderr():
        source = resolve(target)
        changed = _mismatches(saved, source, ranks_per_node)
        timing, is_fast = "", True
        if measure:
            timing, is_fast = _measure(saved, source, resolve(step), step_time, ranks_per_node)
    if changed:
        verdict = f"was tuned for another job: {'; '.join(changed)}. Tune again."
    elif saved.tuned_for:
        verdict = f"matches this machine{' and loader' if target else ''}."
    else:
        verdict = "is valid, but does not say what it was tuned for."
    print(printable(f"{file} {verdict}"))
    if timing:
        print(timing if is_fast else f"{timing} Tune again.")
    raise typer.Exit(MISMATCH if changed or not is_fast else 0)


def _mismatches(config: "LoaderConfig", target: object, ranks_per_node: int | None) -> list[str]:
    from autotune.config import stock_arguments
    from autotune.machine.fingerprint import differences, take_fingerprint

    loader = None
    if target is not None:
        from autotune.loaders.source import open_source

        source = open_source(target)
        loader = source.build(source.given.change(**stock_arguments(config)))
    if config.tuned_for is None:
        return []
    return differences(config.tuned_for, take_fingerprint(loader, ranks_per_node))


def _measure(
    config: "LoaderConfig", target: object, step: Any, step_time: Text, ranks: int | None
) -> tuple[str, bool]:
    """What timing it again showed, and whether it is about as fast as it was."""
    from autotune.api import tune
    from autotune.loaders.source import open_source

    pins = config.model_dump(include=set(KNOBS))
    fixed = open_source(target).fixed
    space = {
        knob: "keep" if value is None or knob in fixed else value for knob, value in pins.items()
    }
    space["sample_cache_dir"] = config.sample_cache_dir
    space["static_data"] = bool(config.static_data)
    result = tune(target, step, space=space, step_time=step_time, ranks_per_node=ranks)
    now, then = result.samples_per_second, config.samples_per_second
    text = f"It measured {format_rate(now)} samples/s"
    if then is None:
        return f"{text}.", True
    return f"{text}, {now / then:.0%} of the saved {format_rate(then)}.", now >= SLOWER * then
