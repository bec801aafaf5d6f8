"""Where reports, files and notes go."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from autotune.errors import TuneError
from autotune.schema import files
from autotune.schema.records import Run
from autotune.schema.wording import printable

if TYPE_CHECKING:
    from rich.text import Text

    from autotune.report.summary import Summary

MISMATCH, FAILED, INTERRUPTED = 1, 2, 130  # exit codes
_HTML, _HTML_TITLE = "html", "DataLoader tuning report"
_KINDS = {files.CONFIG_FORMAT: "a config", files.RUN_FORMAT: "a run"}


def check_outputs(
    output: Path | None,
    html: Path | None,
    record: Path | None,
    reading: Path | None = None,
    html_title: str = _HTML_TITLE,
) -> None:
    """Each may replace only a file of its own kind."""
    seen = {reading.resolve()} if reading else set()
    for path, kind in ((output, files.CONFIG_FORMAT), (html, _HTML), (record, files.RUN_FORMAT)):
        if path is None:
            continue
        files.check_writable(path)
        if path.resolve() in seen:
            raise TuneError(f"{path} is named twice. Give each output a file of its own.")
        seen.add(path.resolve())
        target = path.expanduser()
        if target.is_file() and _kind_of(target, html_title) not in (kind, None):
            what = _KINDS.get(kind, f"a {html_title}")
            raise TuneError(
                f"{path} exists and is not {what} of loader-autotune, so it was left as it"
                " is. Choose another name, or delete it."
            )


def _kind_of(path: Path, html_title: str) -> str | None:
    """None for an empty file, and for the file that stdout is redirected to."""
    with contextlib.suppress(OSError, TuneError), path.open("rb") as file:
        if not (start := file.read(1024)) or os.path.sameopenfile(file.fileno(), 1):
            return None
        return _HTML if f"<title>{html_title}<".encode() in start else files.read_json(path)[0]
    return "another"


def show(run: Run, json: bool = False, markdown: bool = False, stderr: bool = False) -> None:
    from autotune.report import text

    if json or markdown:
        print(text.json_report(run) if json else text.markdown(run))
    else:
        _print_styled(text.styled_text(run), stderr)


def show_summary(summary: "Summary", markdown: bool) -> None:
    from autotune.report import text

    if markdown:
        print(text.summary_as_markdown(summary))
    else:
        _print_styled(text.summary_as_text(summary), stderr=False)


def _print_styled(text: "Text", stderr: bool) -> None:
    from rich.console import Console

    plain = {"color_system": None} if os.environ.get("NO_COLOR") else {}
    Console(stderr=stderr, soft_wrap=True, **plain).print(text)  # type: ignore[arg-type]


def save(runs: dict[str, Run], output: Path | None, html: Path | None, record: Path | None) -> None:
    """The config holds every loader; the report and the record are the training loader's."""
    from autotune import config, result

    check_outputs(output, html, record)  # the program may have made such a file meanwhile
    first = next(iter(runs.values()))
    if output:
        config.save_configs(output, {name: config.config_of(run) for name, run in runs.items()})
    if record:
        files.write_text(record, result.run_as_json(first))
    if html:
        from autotune.report.html import page

        files.write_text(html, page(first))
    if saved := [str(path) for path in (output, record, html) if path]:
        note(f"Saved {', '.join(saved)}.")


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


@contextlib.contextmanager
def users_output_on_stderr() -> Iterator[None]:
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
