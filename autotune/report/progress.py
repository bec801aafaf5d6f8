"""Progress on stderr. It has no thread, since trials are forked: it redraws when it is ticked."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from html import escape

from rich import progress as bars
from rich.console import Console

from autotune.schema.records import Trial
from autotune.schema.units import format_rate
from autotune.schema.wording import describe_settings, printable

REDRAW_SECONDS = 0.25


class Progress:
    def __init__(
        self, elapsed: Callable[[], float], draw: Callable[[float, str, bool], None]
    ) -> None:
        self._elapsed, self._draw = elapsed, draw
        self._count, self._text, self._drawn = 0, "reading samples", 0.0

    def add(self, trial: Trial) -> None:
        self._count += 1
        speed = trial.timing and f"{format_rate(trial.timing.samples_per_second)} samples/s"
        outcome = speed or trial.state
        self._text = printable(
            f"trial {self._count}, {describe_settings(trial.settings)}: {outcome}"
        )
        self._draw(self._elapsed(), self._text, True)

    def tick(self) -> None:
        if (now := self._elapsed()) > self._drawn + REDRAW_SECONDS:
            self._drawn = now
            self._draw(now, self._text, False)


@contextmanager
def show_progress(shown: bool, elapsed: Callable[[], float], budget: float) -> Iterator[Progress]:
    console = Console(stderr=True)
    if not shown:
        yield Progress(elapsed, lambda *_: None)
    elif console.is_jupyter:
        from IPython.display import HTML, display

        cell = display(HTML(""), display_id=True)

        def draw_in_cell(seconds: float, text: str, is_new: bool) -> None:
            cell.update(
                HTML(f'<progress value="{seconds}" max="{budget}"></progress> {escape(text)}')
            )

        try:
            yield Progress(elapsed, draw_in_cell)
        finally:
            cell.update(HTML(""))
    elif console.is_interactive:
        columns = bars.BarColumn(12), bars.TextColumn("{task.completed:.0f} s  {task.description}")
        with bars.Progress(
            *columns,
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        ) as bar:
            task = bar.add_task("", total=budget)

            def draw_bar(seconds: float, text: str, is_new: bool) -> None:
                bar.update(task, completed=seconds, description=text, refresh=True)

            yield Progress(elapsed, draw_bar)
    else:
        yield Progress(elapsed, _log)


def _log(seconds: float, text: str, is_new: bool) -> None:
    if is_new:
        print(f"autotune: {text}", file=sys.stderr, flush=True)
