"""For the Hugging Face Trainer, which builds its loader from `TrainingArguments`."""

from typing import TypeVar

from autotune.errors import TuneError
from autotune.live.adaptive import adaptive
from autotune.schema.files import PathLike

__all__ = ["adaptive_trainer"]

Trainer = TypeVar("Trainer")


def adaptive_trainer(
    trainer: Trainer, *, cache: PathLike | None = None, memory_limit: int | str | None = None
) -> Trainer:
    """Make the trainer's training loader adaptive, and return the trainer."""
    build = getattr(trainer, "get_train_dataloader", None)
    if build is None:
        raise TuneError(f"Expected a transformers.Trainer, not {type(trainer).__name__}.")

    def get_train_dataloader() -> object:
        return adaptive(build(), cache=cache, memory_limit=memory_limit)

    vars(trainer)["get_train_dataloader"] = get_train_dataloader
    return trainer
