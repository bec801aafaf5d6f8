"""Where reports, files and notes go."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from autotune.errors import TuneError
from autotune.schema import files
from autotune.schema.records import Run

MISMATCH, FAILED, INTERRUPTED = 1, 2, 130  # exit codes


def check_outputs(*paths: Path | None, reading: Path | None = None) -> None:
    seen = {reading.resolve()} if reading else set()
    for path in filter(None, paths):
        files.check_writable(path)
        if path.resolve() in seen:
            raise TuneError(f"{path} is named twice. Give each output a file of its own.")
        seen.add(path.resolve())


def show(run: Run, json: bool = False, markdown: bool = False, stderr: bool = False) -> None:
    from rich.console import Console

    from autotune.report import text

    if json or markdown:
        print(text.json_report(run) if json else text.markdown(run))
    else:
        plain = {"color_system": None} if os.environ.get("NO_COLOR") else {}
        Console(stderr=stderr, soft_wrap=True, **plain).print(text.styled_text(run))  # type: ignore[arg-type]


def save(runs: dict[str, Run], output: Path | None, html: Path | None, record: Path | None) -> None:
    """The config holds every loader; the report and the record are the training loader's."""
    from autotune import config, result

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
    print(text, file=sys.stderr, flush=True)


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
