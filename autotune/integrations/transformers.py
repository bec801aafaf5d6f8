"""For the Hugging Face Trainer, which builds its loader from `TrainingArguments`."""

from collections.abc import Mapping
from typing import TypeVar

from autotune.errors import TuneError
from autotune.live.adaptive import adaptive
from autotune.live.metrics import metrics
from autotune.schema.files import PathLike
from search_spaces import SearchSpace

__all__ = ["adaptive_trainer"]

Trainer = TypeVar("Trainer")


def adaptive_trainer(
    trainer: Trainer,
    *,
    cache: PathLike | None = None,
    memory_limit: int | str | None = None,
    space: SearchSpace | Mapping[str, object] | PathLike | None = None,
    static_data: bool = False,
    exact: bool = False,
) -> Trainer:
    """Make the trainer's training loader adaptive, and return the trainer. `autotune.metrics` of
    that loader join each log of the loss, and so reach whatever `report_to` names."""
    build = getattr(trainer, "get_train_dataloader", None)
    if build is None:
        raise TuneError(f"Expected a transformers.Trainer, not {type(trainer).__name__}.")

    log, latest = getattr(trainer, "log", None), list[object]()

    def get_train_dataloader() -> object:
        latest[:] = [
            adaptive(
                build(),
                cache=cache,
                memory_limit=memory_limit,
                space=space,
                static_data=static_data,
                exact=exact,
            )
        ]
        return latest[0]

    def log_with_metrics(logs: dict[str, float], *arguments: object, **options: object) -> object:
        assert log
        if latest and "loss" in logs:
            logs.update(metrics(latest[0]))
        return log(logs, *arguments, **options)

    if log:
        vars(trainer)["log"] = log_with_metrics
    vars(trainer)["get_train_dataloader"] = get_train_dataloader
    return trainer
