"""`autotune run --tune-only`, with a space that opens knobs which would change a training."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from autotune.cli.output import note
from autotune.errors import TuneError
from autotune.launcher.launch import Outcome, launch
from autotune.live.run_directory import RunOptions
from autotune.live.space import CHANGE_THE_TRAINING
from search_spaces.knobs import READ_KNOBS


def tune_and_search(
    command: Sequence[str], options: RunOptions, budget: float, meanwhile: Callable[[], None]
) -> Outcome:
    space = options.space
    assert space
    closed = dict.fromkeys((*CHANGE_THE_TRAINING, *READ_KNOBS), "keep")
    first = launch(command, replace(options, space=space.model_copy(update=closed)), meanwhile)

    from autotune.launcher.program_runner import Interrupted, ending_signal
    from autotune.launcher.program_search import search_program

    if number := ending_signal(first.signals):
        return Outcome(first.code or -number, {})
    if first.code:
        note("autotune: the program must first run with its own settings, and it failed.")
        return Outcome(first.code, {})
    if first.is_reported_elsewhere:
        raise TuneError("This search starts the program again, so run it on one node.")
    if not first.runs:
        return first
    note("autotune: starting the program again for the search. Its output is not shown.")
    try:
        return Outcome(0, search_program(command, options, space, budget, first))
    except Interrupted as interrupt:
        return Outcome(-interrupt.number, {})
