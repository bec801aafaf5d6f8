"""`autotune export`."""

from enum import Enum
from typing import Annotated

from typer import Option

from autotune.cli.options import ConfigFile, Name, Text
from autotune.cli.output import note

Style = Enum("Style", {name: name for name in ("python", "hf", "hydra", "argparse", "env")})  # type: ignore[misc]


def export(
    file: ConfigFile,
    style: Annotated[Style, Option("--format", help="The job's vocabulary.")] = "python",  # type: ignore[assignment]
    name: Name = None,
    prefix: Annotated[Text, Option(help="The Hydra group (data), or a prefix for env.")] = None,
    knobs: Annotated[
        Text,
        Option(help="Which to print: all, or a list like num_workers=your_name,prefetch_factor."),
    ] = None,
) -> None:
    """Print a config as code, a script's flags, Hydra overrides or variables."""
    from autotune.config import load
    from autotune.report.export import export as translate
    from autotune.report.export import parse_knobs

    chosen = None if knobs is None else parse_knobs(knobs, style.value)
    text, notes = translate(load(file, name), style.value, prefix, chosen)
    print(text)
    for one in notes:
        note(one)
