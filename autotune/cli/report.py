"""`autotune report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from autotune.cli.options import (
    Html,
    Json,
    Markdown,
)
from autotune.cli.output import (
    check_outputs,
    save,
    show,
)


def report(
    file: Annotated[Path, Argument(help="A run, from --record or Result.save.")],
    html: Html = None,
    json: Json = False,
    markdown: Markdown = False,
) -> None:
    """Show the report of a saved run."""
    from autotune.result import load_run

    check_outputs(None, html, None, reading=file)
    saved = load_run(file)
    show(saved, json, markdown)
    save({"train": saved}, None, html, None)
