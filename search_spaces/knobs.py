"""The knob table. Each field of `Settings` is one row.

The search space, the config, `--set`, the exports and the report's columns follow from it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from operator import attrgetter
from typing import NamedTuple, TypeVar, cast

Value = int | bool | None
Default = TypeVar("Default")

MIN_STEPS = 20  # that a searched batch size leaves in an epoch
_DOUBLINGS = tuple(2**k for k in range(24))
_WORKER_COUNTS = (*range(17), *(step * 2**k for k in range(1, 8) for step in range(9, 17)))


class Job(NamedTuple):
    """What a knob's range under "auto" may depend on."""

    own: int  # the knob's value in the loader as given, or 0
    cores: float
    samples: float | None  # in an epoch
    batches: int | None


@dataclass(frozen=True, kw_only=True)
class Knob:
    column: str  # its title in the report
    drawback: str  # what the user gives up by changing it
    searched: bool = False  # by the default space
    lowest: int | None = None  # None: a switch, not a count
    auto: Callable[[Job], tuple[int, int]] | None = None  # a count's range under "auto"
    ladder: tuple[int, ...] = _DOUBLINGS  # the values of a range that are candidates
    with_workers: Value = None  # if set, it is void without workers, and this is torch's default
    changes_step: bool = False  # so the step is timed again for each value
    changes_reads: bool = False  # no stock DataLoader has it, and it is used only where it is safe
    modelled: bool = False  # else each value is simply tried on the best settings
    loader_argument: bool = True
    statement: str | None = None  # how Python code sets one that is no DataLoader argument
    variable: str | None = None  # and how the environment does
    trainer_flag: str | None = None  # of Hugging Face's TrainingArguments

    def default(self, value: Default) -> Default:
        return field(default=value, metadata={"knob": self})


def _batch_sizes(job: Job) -> tuple[int, int]:
    most = max(1, int(job.samples // MIN_STEPS)) if job.samples else 1024
    most = min(most, max(4096, 4 * job.own))
    return 8 if most >= 8 else 1, 2 ** (most.bit_length() - 1)


def _worker_counts(job: Job) -> tuple[int, int]:
    return 0, max(job.own, min(max(64, int(2 * job.cores)), job.batches or 2**20))


@dataclass(frozen=True)
class Settings:
    """A value for every knob. `threads=None` leaves torch's thread count alone."""

    batch_size: int | None = Knob(
        column="batch",
        drawback="It changes the optimisation.",
        lowest=1,
        auto=_batch_sizes,
        changes_step=True,
        modelled=True,
        trainer_flag="per_device_train_batch_size",
    ).default(None)
    num_workers: int = Knob(
        column="workers",
        drawback="Random augmentations and a stream's order follow the worker count.",
        searched=True,
        lowest=0,
        auto=_worker_counts,
        ladder=_WORKER_COUNTS,
        modelled=True,
        trainer_flag="dataloader_num_workers",
    ).default(0)
    prefetch_factor: int | None = Knob(
        column="prefetch",
        drawback="Queued batches take memory.",
        searched=True,
        lowest=1,
        auto=lambda job: (1, 32),
        with_workers=2,
        modelled=True,
        trainer_flag="dataloader_prefetch_factor",
    ).default(None)
    pin_memory: bool = Knob(
        column="pin",
        drawback="Pinned copies take memory.",
        searched=True,
        changes_step=True,
        modelled=True,
        trainer_flag="dataloader_pin_memory",
    ).default(False)
    persistent_workers: bool = Knob(
        column="persist",
        drawback="Workers then stop seeing changes to the dataset.",
        with_workers=False,
        modelled=True,
        trainer_flag="dataloader_persistent_workers",
    ).default(False)
    in_order: bool = Knob(
        column="order",
        drawback="Batches then come out of order.",
        modelled=True,
    ).default(True)
    threads: int | None = Knob(
        column="threads",
        drawback="It applies to the whole process.",
        lowest=1,
        auto=lambda job: (1, max(1, int(job.cores), job.own)),
        changes_step=True,
        modelled=True,
        loader_argument=False,
        statement="torch.set_num_threads({})",
        variable="OMP_NUM_THREADS",
    ).default(None)
    sample_cache: bool = Knob(
        column="cache",
        drawback="It takes memory.",
        changes_reads=True,
        modelled=True,
        loader_argument=False,
    ).default(False)
    read_threads: int = Knob(
        column="readers",
        drawback="Storage gets more requests at once.",
        lowest=0,
        auto=lambda job: (0, 0),  # the reads themselves decide
        changes_reads=True,
        modelled=True,
        loader_argument=False,
    ).default(0)
    batched_reads: bool = Knob(
        column="batched",
        drawback="None.",
        changes_reads=True,
        modelled=True,
        loader_argument=False,
    ).default(False)
    shared_slots: bool = Knob(
        column="slots",
        drawback="Its buffers stay between batches.",
        changes_reads=True,
        modelled=True,
        loader_argument=False,
    ).default(False)
    reuse_workers: bool = Knob(
        column="reuse",
        drawback="Idle workers hold memory between epochs.",
        changes_reads=True,
        modelled=True,
        loader_argument=False,
    ).default(False)
    call_cache: bool = Knob(
        column="calls",
        drawback="It takes memory.",
        changes_reads=True,
        modelled=True,
        loader_argument=False,
    ).default(False)
    fast_transforms: bool = Knob(
        column="kernels",
        drawback="None.",
        changes_reads=True,
        modelled=True,
        loader_argument=False,
    ).default(False)

    def change(self, **knobs: Value) -> Settings:
        """A copy with these knobs, and whatever else must follow for a DataLoader to accept it."""
        values = {**vars(self), **knobs}
        for name in WORKER_KNOBS:
            if values["num_workers"] == 0:
                values[name] = getattr(Settings, name)
            elif values[name] is None:
                values[name] = KNOBS[name].with_workers
        return replace(self, **values)

    @property
    def size(self) -> int:
        """The batch size, by which costs scale. A ready-made batch counts as one."""
        return self.batch_size or 1

    @property
    def step_knobs(self) -> tuple[Value, ...]:
        """Settings that agree in these have the same step."""
        return _step_knobs(self)

    @property
    def read_knobs(self) -> tuple[Value, ...]:
        """Settings that agree in these read a batch in the same way. All are off in stock."""
        return _read_knobs(self)

    @property
    def changes_samples(self) -> bool:
        """Whether reads are skipped, threaded or batched, which a dataset must be found fit for."""
        return any(getattr(self, name) for name in SAMPLE_KNOBS)

    @property
    def is_fast(self) -> bool:
        return any(self.read_knobs)

    @property
    def caches(self) -> bool:
        return self.sample_cache or self.call_cache

    @property
    def keeps_workers(self) -> bool:
        return self.persistent_workers or self.reuse_workers

    @property
    def queued(self) -> int:
        """How many batches are requested ahead."""
        return self.num_workers * (self.prefetch_factor or 0)


KNOBS = {row.name: cast(Knob, row.metadata["knob"]) for row in fields(Settings)}
LOADER_KNOBS = tuple(name for name, knob in KNOBS.items() if knob.loader_argument)
WORKER_KNOBS = tuple(name for name, knob in KNOBS.items() if knob.with_workers is not None)
READ_KNOBS = tuple(name for name, knob in KNOBS.items() if knob.changes_reads)
SAMPLE_KNOBS = READ_KNOBS[:3]
_read_knobs = attrgetter(*READ_KNOBS)
_step_knobs = attrgetter(*(name for name, knob in KNOBS.items() if knob.changes_step))
