"""`autotune export`."""

from enum import Enum
from typing import Annotated

from typer import Option

from autotune.cli.options import ConfigFile, Name, Text
from autotune.cli.output import note

Style = Enum("Style", {name: name for name in ("python", "hf", "hydra", "env")})  # type: ignore[misc]


def export(
    file: ConfigFile,
    style: Annotated[Style, Option("--format", help="The job's vocabulary.")] = "python",  # type: ignore[assignment]
    name: Name = None,
    prefix: Annotated[Text, Option(help="The Hydra group (data), or a prefix for env.")] = None,
) -> None:
    """Print a config as code, Trainer flags, Hydra overrides or variables."""
    from autotune.config import load
    from autotune.report.export import export as translate

    text, left_out = translate(load(file, name), style.value, prefix)
    print(text)
    if left_out:
        note(f"This format has no word for {', '.join(left_out)}: set that yourself.")
