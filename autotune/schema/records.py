"""What is measured and decided, as plain data. `Run` is the saved form of a whole tuning.

Throughout the package, a "stream" is an IterableDataset, the "caller" is the process that called
`tune`, the "given" settings are the user's own, and the "plan" is indices drawn ahead of trials.
"""

import math
from dataclasses import dataclass
from typing import Literal

from search_spaces.knobs import Settings

Stage = Literal["probe", "search", "headroom", "confirm", "what-if", "live", "first-epoch"]
State = Literal[
    "ok",
    "error",  # the loader raised
    "step-error",
    "crashed",
    "timeout",
    "unpicklable",
    "memory",
    "shared-memory",
    "open-files",
    "out-of-memory",  # the step did not fit
    "out-of-time",  # the budget ended; says nothing about the settings
]
Bound = Literal["step", "cores", "storage", "transfer", "memory"]
StepKind = Literal["real", "replay", "none"]
StepPlace = Literal["child", "here", "step_time", "none", "live"]
Cause = Literal[
    "empty",  # the loader gave no batch
    "device-in-fork",  # a forked process cannot use the accelerator
    "fork",  # the error blames forking in some other way
    "pinning",
    "deadlock",  # every thread of a fork waited for another
    "inherited",  # a fork needed a connection or a pipe of the program's
    "writes",  # a check was stopped before it wrote to a file
]
Basis = Literal["measured", "estimated", "absent"]
CLEAR_GAIN = 1.5
STORE_BYTES = 40  # that a cache takes for each sample, beside the sample
NO_WAITS = "reads hardly wait"  # as the reason for no threads
WHOLE_MACHINE = "the machine"  # as the source of a limit


@dataclass(frozen=True)
class Effort:
    """How long a trial times its steady state."""

    min_seconds: float
    max_seconds: float  # passed only to finish a worker cycle
    precision: float  # the relative standard error that is enough
    min_cycles: int = 3  # in which every worker delivers a batch
    min_batches: int = 0
    wanted_batches: int = 0  # taken if `max_seconds` allows, to meet a step's recurring slow call
    min_batches_if_uneven: int = 0  # where `precision` is not reached
    cutoff_seconds: float = math.inf  # for the whole trial, which then estimates from what it has
    hopeless_below: float = 0.0  # samples a second
    steps: int | None = None  # an exact count instead, for ranks that must step together
    is_single_pass: bool = False


@dataclass(frozen=True)
class Timing:
    """Durations are seconds per batch unless their name says otherwise."""

    samples_per_second: float  # over a whole epoch, with the start-up that recurs
    error: float  # its relative standard error
    samples_per_batch: float
    batches: int  # how many the trial took
    period: float  # from one batch to the next in the steady state
    wait: float
    step: float  # on the host
    step_cpu: float = 0.0
    device: float = 0.0  # queued work, which overlaps the host's
    receive: float = 0.0  # taking a finished batch from a worker
    receive_cpu: float = 0.0
    send_cpu: float = 0.0  # a worker's CPU time between reads
    reads: tuple[tuple[float, float], ...] = ()  # of single batches: CPU time, time blocked
    startup_seconds: float = 0.0  # starting and stopping the workers, once
    active_workers: int = 0  # those that were given anything to read
    other_cores: float = 0.0  # cores that other programs kept busy meanwhile
    stolen_share: float = 0.0  # of the cores' time, what a virtual machine's host withheld
    step_pattern: tuple[float, ...] = ()  # of a periodic step: each call, over the mean one
    other_loaders: float = 0.0  # the loop's wait for those, beside its step

    @property
    def on_the_host(self) -> float:
        """From getting a batch to asking for the next."""
        return self.step + self.other_loaders

    @property
    def step_pace(self) -> float:
        """The time of a step, whether the host or the device sets it."""
        return max(self.on_the_host, self.device)

    @property
    def waiting(self) -> float:
        """The share of the time in which neither the step nor the device has work."""
        return max(0.0, 1 - self.step_pace / self.period)


@dataclass(frozen=True)
class Footprint:
    """Memory in bytes, as measured in one trial."""

    host: int = 0  # all that loading added, shared memory included
    per_worker: int = 0  # private to a worker
    main: int = 0  # added to the training process
    batch: int = 0  # mean
    largest_batch: int = 0
    shared_fraction: float = 1.0  # of a batch, the part that travels through shared memory
    tensors: int = 0  # in a batch; each holds a file descriptor while queued
    device: int | None = None  # torch's reserved peak


@dataclass(frozen=True)
class Failure:
    state: State
    reason: str
    traceback: str = ""
    cause: Cause | None = None  # where the tuner acts on more than the state

    @property
    def is_the_steps(self) -> bool:
        return self.state in ("step-error", "out-of-memory")


@dataclass(frozen=True)
class Trial:
    settings: Settings
    stage: Stage
    seconds: float
    step: StepKind = "real"
    timing: Timing | None = None
    footprint: Footprint = Footprint()
    failure: Failure | None = None

    @property
    def state(self) -> State:
        return self.failure.state if self.failure else "ok"


@dataclass(frozen=True)
class Limits:
    """What one process of the job may use. Each source names the tightest limit."""

    cores: float
    memory: int
    cores_source: str = WHOLE_MACHINE
    memory_source: str = "free memory"
    shared_memory: int | None = None
    open_files: int | None = None  # still unused
    ranks: int = 1  # on this node


@dataclass(frozen=True)
class Growth:
    """Memory that builds up over an epoch."""

    copied: int = 0  # Python objects of the dataset, which a forked worker copies as it reads
    samples_per_page: float = 1.0  # how many samples' objects share a page of them
    kept_per_sample: float = 0.0  # what the dataset holds on to


@dataclass(frozen=True)
class Shortcuts:
    """What the knobs of `fast` can do for a dataset, as a few reads have shown.
    Times and sizes are for one sample."""

    read_cpu: float = 0.0  # in the stock way
    read_blocked: float = 0.0
    rows: int = 0  # of the dataset
    cut: str = ""  # how a sample is kept, in words; empty where it cannot be
    depth: int | None = None  # the stages of a pipeline that repeat; None: the whole read
    is_in_place: bool = False  # the later stages write to their input
    helper: str = ""  # or the dataset's function whose result is kept
    hit_cpu: float = 0.0
    fill_cpu: float = 0.0  # a first read, with storing it
    sample_bytes: int = 0
    room: int = 0  # bytes that this rank may add to the cache
    ranks: int = 1  # that share it
    is_in_memory: bool = True
    is_filling: bool = False  # during a training's first epoch
    threads: int = 0  # that are safe and of use
    can_batch: bool = False
    batched_cpu: float = 0.0
    harmless: tuple[str, ...] = ()  # paths that reads write
    scratch: tuple[str, ...] = ()  # those of them that every read overwrites
    batch_size: int = 1  # of the batch that was tried
    identity: str = ""  # equal on ranks with the same data
    why_no_cache: str = ""
    why_no_threads: str = ""
    why_no_batching: str = ""
    calls: tuple[str, ...] = ()  # the library calls that are cached, in place of a cut
    source_bytes: int = 0  # of the files or the bytes that those decode
    kernels: tuple[str, ...] = ()  # the stages of pipelines that are sped up
    slowest_stage: str = ""  # of the others
    why_no_kernels: str = ""  # where they would gain
    kernel_cpu: float = 0.0  # a read with them, and with no cache
    can_share: bool = False  # slots
    can_reuse: bool = False  # workers

    @property
    def is_cached(self) -> bool:
        return bool(self.cut or self.calls)

    @property
    def offered(self) -> dict[str, int]:
        """The value of each knob that is worth trying."""
        values = {
            "sample_cache": bool(self.cut),
            "read_threads": self.threads,
            "batched_reads": self.can_batch,
            "shared_slots": self.can_share,
            "reuse_workers": self.can_reuse,
            "call_cache": bool(self.calls),
            "fast_transforms": bool(self.kernels),
        }
        return {knob: value for knob, value in values.items() if value}

    @property
    def share(self) -> float:
        """Of the data, that the cache holds."""
        return min(1.0, self.room * self.ranks / self._whole_bytes)

    @property
    def cache_bytes(self) -> int:
        """Of one rank."""
        return min(self.room, self._whole_bytes // self.ranks)

    @property
    def _whole_bytes(self) -> int:
        if not self.rows:  # a stream of unknown length
            return max(1, self.room * self.ranks)
        return self.rows * (self.sample_bytes + STORE_BYTES)


@dataclass(frozen=True)
class CacheUse:
    """Of a recommendation with `sample_cache`, whose own speed is that of later epochs."""

    most_bytes: int  # for one rank
    folder: str | None
    first_samples_per_second: float | None  # measured, in the epoch that fills it
    hits: float | None = None  # the share of the lookups so far, during a training


@dataclass(frozen=True)
class Workload:
    """What is known of the data before any trial."""

    samples: float | None = None  # in an epoch; None for a stream of unknown length
    batches: int | None = None  # in an epoch, at the loader's own batch size
    drop_last: bool = False
    stream: bool = False
    shards: int | None = None
    sampler_seconds: float = 0.0  # until the sampler gives its first index, every epoch
    worker_bytes: int = 0  # of a worker that has just started
    worker_start_cpu: float = 0.0  # the CPU seconds that it took to start
    fork_cpu: float = 0.0  # and those of its parent, which starts one after the other
    growth: Growth = Growth()
    cached_seconds: float | None = None  # to load a sample that the dataset itself has kept
    shortcuts: Shortcuts | None = None  # None: nobody has looked

    def epoch_batches(self, batch_size: int | None) -> int | None:
        if batch_size is None or self.samples is None:
            return self.batches
        return max(1, (math.floor if self.drop_last else math.ceil)(self.samples / batch_size))


@dataclass(frozen=True)
class Finding:
    code: str
    message: str


@dataclass(frozen=True)
class Part:
    """A share of one batch's time."""

    name: str
    kind: Literal["read", "transform", "collate", "transfer", "copy", "step"]
    seconds: float


@dataclass(frozen=True)
class Card:
    """The accelerator. A figure that the driver withholds is None."""

    name: str
    total_bytes: int | None = None
    others_bytes: int | None = None
    utilisation: float | None = None  # 0 to 1, in a trial of the recommended settings


@dataclass(frozen=True)
class PooledResult:
    """A setting's figures, pooled over its confirmation runs."""

    settings: Settings
    samples_per_second: float
    error: float  # relative standard error
    waiting: float  # the share of time spent waiting for data
    host_memory_bytes: int  # forecast for a whole epoch
    runs: int
    confirmed: bool = True  # False: time ran out before repeated runs bore it out
    replayed: bool = False  # timed against a replay of the step
    device_memory_bytes: int | None = None


@dataclass(frozen=True)
class Comparison:
    """The speed of one setting over another's, from rounds in which each ran once."""

    ratio: float
    low: float  # of the 95% interval
    high: float
    rounds: int

    @property
    def is_wide(self) -> bool:
        """Then only its lower end is claimed."""
        return self.high > 1.5 * self.low


@dataclass(frozen=True)
class Program:
    """The whole of a program under `autotune run`, beside one of its loaders."""

    seconds: float
    loop_seconds: float  # inside loops over the loader; 0 if unknown
    samples: float  # that those loops took
    tuning_seconds: float  # checks, decisions, restarts and slower trials

    @property
    def has_overlaps(self) -> bool:
        """Loops that are nested, or on several threads, can add up to more than the program."""
        return self.loop_seconds > self.seconds


@dataclass(frozen=True)
class RankResult:
    """One rank of a job with several."""

    rank: int
    node: str
    cores: float
    settings: Settings
    waiting: float  # the share of time spent waiting for its own data
    waiting_before: float | None = None  # with the loader as given


@dataclass(frozen=True)
class Verdict:
    bound: Bound  # with the recommendation
    bound_before: Bound | None  # with the loader as given
    ceiling: float | None  # the samples a second that the step alone allows


@dataclass(frozen=True)
class OverLimit:
    """A setting that was not launched, since it is forecast to pass a limit."""

    settings: Settings
    limit: State
    needs: int  # bytes, or open files
    gain: float  # over the recommendation, by the model


@dataclass(frozen=True)
class Fingerprint:
    """What a config was tuned for. None is unknown."""

    cores: float | None = None  # per rank
    memory_bytes: int | None = None  # per rank, used or not
    gpu: str | None = None
    ranks: int | None = None  # on a node
    start_method: str | None = None
    batch_size: int | None = None
    dataset: str | None = None
    dataset_length: int | None = None
    transforms: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Run:
    """Everything that a report needs."""

    given: Settings
    tuned: tuple[str, ...]  # the knobs that were searched or pinned
    recommended: PooledResult
    yours: PooledResult | None  # None where the loader as given failed, or changes the data
    limits: Limits
    workload: Workload
    fingerprint: Fingerprint
    seconds: float
    step: StepPlace
    trials: tuple[Trial, ...] = ()
    others: tuple[PooledResult, ...] = ()  # finalists that lost
    verdict: Verdict | None = None
    breakdown: tuple[Part, ...] = ()
    findings: tuple[Finding, ...] = ()
    curve: tuple[tuple[int, float], ...] = ()  # the model's samples a second, by worker count
    card: Card | None = None
    world_size: int = 1
    comparison: Comparison | None = None  # of the recommendation with yours, where confirmed
    program: Program | None = None
    ranks: tuple[RankResult, ...] = ()  # where there are several
    cache: CacheUse | None = None
    static_data: bool = False  # the user's word that files and remote objects do not change
    keep_dir: str | None = None
    also_on: tuple[str, ...] = ()  # knobs that every trial ran with, whatever its settings say

    @property
    def settings(self) -> Settings:
        """To run with. Where each rank has tuned for itself, those of the one that needs most."""
        each = (self.recommended.settings, *(one.settings for one in self.ranks))
        return max(each, key=lambda settings: (settings.num_workers, settings.queued))

    def basis_of(self, result: PooledResult) -> Basis:
        """A speed is measured only if its settings ran with the step itself."""
        return "estimated" if result.replayed and self.step in ("here", "live") else "measured"

    @property
    def basis(self) -> dict[str, Basis]:
        """Of each kind of figure."""
        own = self.basis_of(self.recommended)
        yours: Basis = self.basis_of(self.yours) if self.yours else "absent"
        return {
            "samples_per_second": own,
            "yours": yours,
            "speedup": own if yours == "measured" else yours,
            "host_memory_bytes": "estimated",
            "ceiling": "estimated" if self.verdict and self.verdict.ceiling else "absent",
            "breakdown": "estimated" if self.breakdown else "absent",
            "curve": "estimated" if self.curve else "absent",
            "program_speedup": "estimated" if self.program_speedup else "absent",
        }

    @property
    def program_speedup(self) -> float | None:
        """Of this run of the whole program, tuning included."""
        saved = self.saved_seconds
        return None if saved is None or not self.program else 1 + saved / self.program.seconds

    @property
    def saved_seconds(self) -> float | None:
        """In loops over this loader, less what tuning cost. Only where a gain is stated."""
        program, shown, yours = self.program, self.comparison, self.yours
        if not (program and program.seconds and program.samples and yours):
            return None
        if program.has_overlaps:
            return None
        if shown and shown.low > 1 and not self.clear_gain:
            ratio = shown.low if shown.is_wide else shown.ratio
            saved = program.samples / self.recommended.samples_per_second * (ratio - 1)
            return saved - program.tuning_seconds
        if not (self.clear_gain and program.loop_seconds):
            return None
        before = program.samples * self.clear_gain / self.recommended.samples_per_second
        return before - program.loop_seconds

    @property
    def clear_gain(self) -> float | None:
        """Of a training loop, where no rounds have pinned it down, but errors cannot explain it."""
        best, yours, ratio = self.recommended, self.yours, self.speedup
        is_pinned_down = self.comparison and not self.comparison.is_wide
        if self.step != "live" or is_pinned_down or not (yours and ratio):
            return None
        is_crowded = self.verdict and self.verdict.bound == "cores" and best.settings.num_workers
        if yours.replayed and is_crowded and not yours.settings.num_workers:
            ratio *= yours.waiting  # workers slow the step, so only the loading is certain
        least = ratio / (1 + 2 * math.hypot(best.error, yours.error))
        return ratio if ratio >= CLEAR_GAIN and least > 1 else None

    @property
    def speedup(self) -> float | None:
        if self.yours is None:
            return None
        return self.recommended.samples_per_second / self.yours.samples_per_second

    def timing(self, settings: Settings) -> Timing | None:
        """Of the last trial with these settings."""
        return next(
            (t.timing for t in self.trials[::-1] if t.timing and t.settings == settings), None
        )
