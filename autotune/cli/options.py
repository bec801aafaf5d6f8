"""Options that several commands take."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from autotune.errors import TuneError
from autotune.report.log import log_to_stderr
from autotune.schema.arguments import parse_space

if TYPE_CHECKING:
    from search_spaces import SearchSpace


def _set_verbose(verbose: bool) -> bool:
    if verbose:
        log_to_stderr()
    return verbose


Text = str | None
Step = Annotated[Text, Option(help="The training step: file.py:step, or 'file.py:make_step()'.")]
StepTime = Annotated[Text, Option(help="In place of --step, how long one takes: 0.05, or 50ms.")]
Space = Annotated[
    Text, Option(help="A preset (default, fast, full, inference, low-memory), or a TOML file.")
]
Knobs = Annotated[
    list[str] | None,
    Option("--set", help="One knob of the space: batch_size=auto, =64, =32,64 or =16..256."),
]
Output = Annotated[Path | None, Option("--output", "-o", help="Save the config to this file.")]
Html = Annotated[Path | None, Option(help="Write the report, with plots, to this file.")]
Record = Annotated[Path | None, Option(help="Save the whole run, for report, plan and compare.")]
Json = Annotated[bool, Option("--json", help="Print the report as JSON.")]
Markdown = Annotated[bool, Option("--markdown", help="Print the report as Markdown.")]
MemoryLimit = Annotated[Text, Option(help="The host memory that loading may add, like 8GiB.")]
StaticData = Annotated[
    bool, Option("--static-data", help="Files and remote objects do not change during the run.")
]
Keep = Annotated[
    Path | None, Option(help="Keep decoded data in this folder, so that later runs start warm.")
]
Ranks = Annotated[int | None, Option(min=1, help="For a job with this many ranks on each node.")]
Name = Annotated[Text, Option(help="Which loader's config. By default the training loader's.")]
ConfigFile = Annotated[Path, Argument(help="A saved config, or a saved run.")]
TARGET_HELP = "A DataLoader, Dataset or factory: file.py:name, module:name or 'file.py:name(...)'."
Verbose = Annotated[
    bool,
    Option(
        "--verbose", "-v", callback=_set_verbose, help="Log why each setting is tried or dropped."
    ),
]


def read_space(
    space: str | None, knobs: list[str] | None, static_data: bool = False, keep: Path | None = None
) -> "SearchSpace":
    changes: dict[str, object] = {}
    for knob in knobs or ():
        name, equals, value = knob.partition("=")
        if not equals:
            raise TuneError(f"--set takes knob=value, like batch_size=auto, not {knob!r}.")
        low, dots, high = value.partition("..")
        listed = value.split(",") if "," in value else value
        changes[name.strip().replace("-", "_")] = {"min": low, "max": high} if dots else listed
    return parse_space(
        {**dict(parse_space(space)), **changes}, static_data, keep and keep.absolute()
    )
