"""Two runs side by side: speed, memory, the step and each stage of loading."""

from dataclasses import dataclass, replace

from autotune.comparison.cautions import cautions, was_busy
from autotune.comparison.changes import BUSY_DRIFT, CORE_DRIFT, Change, change_of, memory_change
from autotune.comparison.figures import Figure, loading_of, speed_of, step_of, timings_alike
from autotune.model.memory import MemoryForecast
from autotune.schema.records import Finding, Run

MOST_PACE = 2.0  # a slowdown of all CPU work up to this is put down to the machine
MOSTLY = 0.8

# With workers, a read also writes its batch to shared memory.
_SAME_READS = (
    lambda s: (s.num_workers > 0, s.read_knobs, s.batch_size),
    lambda s: (s.num_workers > 0, s.read_knobs),
)
_SAME_STEP = (lambda s: s.step_knobs, lambda s: s.batch_size, lambda s: None)


@dataclass(frozen=True)
class Stage:
    """Seconds for a sample. 0 in a run that lacks it."""

    name: str
    old: float
    new: float


@dataclass(frozen=True)
class Difference:
    old: Run
    new: Run
    tolerance: float
    changes: dict[str, Change]  # of speed, speed_as_written, memory, loading and step
    stages: tuple[Stage, ...]  # of loading
    cautions: tuple[Finding, ...]

    @property
    def regressions(self) -> list[str]:
        return [name for name, change in self.changes.items() if change.outcome == "worse"]

    @property
    def changed_stage(self) -> Stage | None:
        """The one that moved most, of the loading or the step that changed. Losses come first."""
        for outcome, sign in (("worse", 1), ("better", -1)):
            moved = {name for name, change in self.changes.items() if change.outcome == outcome}
            stages = list(self.stages) if "loading" in moved else []
            if "step" in moved:
                stages.append(Stage("step", self.changes["step"].old, self.changes["step"].new))
            if stages:
                return max(stages, key=lambda stage: sign * (stage.new - stage.old))
        return None


def difference_of(old: Run, new: Run, tolerance: float) -> Difference:
    found = list(cautions(old, new))
    loading, stages = _loading(old, new)
    if not loading:
        found.append(_why_no_loading(old, new))
    step = _step(old, new)
    pace = _pace(loading, step) if loading and step else 1.0
    if pace != 1:
        found.append(
            Finding(
                "other-pace",
                f"Loading and the step both compute on the CPU, and both took about {pace:.1f}x as"
                " long. That is taken for the pace of the cores. If the work has grown, as with"
                " larger images, it is a real change.",
            )
        )
    drift = CORE_DRIFT * max(pace, 1 / pace)

    def by_the_clock(pair: tuple[Figure, Figure], is_speed: bool) -> Change:
        """Only the run that came out behind can have a busy machine to blame."""
        behind = old if (pair[1].value > pair[0].value) == is_speed else new
        return change_of(*pair, tolerance, BUSY_DRIFT if was_busy(behind) else drift, is_speed)

    changes = {name: by_the_clock(pair, True) for name, pair in _speeds(old, new).items()}
    changes["memory"] = memory_change(_memory(old, old), _memory(new, old), tolerance)
    if loading:  # its times leave out the waits for a core
        changes["loading"] = change_of(*loading, tolerance, drift)
    if step:
        changes["step"] = by_the_clock(step, False)
    return Difference(old, new, tolerance, changes, stages, tuple(found))


def _speeds(old: Run, new: Run) -> dict[str, tuple[Figure, Figure]]:
    if (old.step == "none") != (new.step == "none"):
        return {}
    speeds = {"speed": (speed_of(old, old.recommended), speed_of(new, new.recommended))}
    # Tuning would undo a change to the script's own settings, and so hide it.
    is_rewritten = old.given.change(threads=None) != new.given.change(threads=None)
    if is_rewritten and old.yours and new.yours:
        speeds["speed_as_written"] = speed_of(old, old.yours), speed_of(new, new.yours)
    return speeds


def _memory(run: Run, like: Run) -> int:
    """With the workers of `like`: another pick is no change in what the data takes."""
    theirs = like.recommended.settings
    settings = replace(
        run.recommended.settings,
        num_workers=theirs.num_workers,
        prefetch_factor=theirs.prefetch_factor,
        persistent_workers=theirs.persistent_workers,
        pin_memory=theirs.pin_memory,
        sample_cache=theirs.sample_cache,
    )
    # A lone worker also holds the pages that several would share.
    alike = [t for t in run.trials if t.timing and t.settings.num_workers == theirs.num_workers]
    return MemoryForecast(alike or run.trials, run.workload, run.limits).host_bytes(settings)


def _loading(old: Run, new: Run) -> tuple[tuple[Figure, Figure] | None, tuple[Stage, ...]]:
    if not (alike := timings_alike(old, new, _SAME_READS, need_reads=True)):
        return None, ()
    (before, then), (after, now) = loading_of(old, alike[0]), loading_of(new, alike[1])
    stages = (Stage(name, then.get(name, 0.0), now.get(name, 0.0)) for name in then | now)
    return (before, after), tuple(stages)


def _why_no_loading(old: Run, new: Run) -> Finding:
    why = "the runs share no way of reading, such as with workers or without"
    for name, run in (("new", new), ("old", old)):
        if not any(trial.timing and trial.timing.reads for trial in run.trials):
            why = f"the {name} run lacks the times of single reads"
    return Finding(
        "not-compared",
        f"The stages of loading are not compared: {why}. Record both with `autotune tune` or"
        " `autotune run --tune-only`, and the same space.",
    )


def _step(old: Run, new: Run) -> tuple[Figure, Figure] | None:
    alike = timings_alike(old, new, _SAME_STEP, need_reads=False)
    if not alike or "none" in (old.step, new.step):
        return None
    return step_of(old, alike[0]), step_of(new, alike[1])


def _pace(loading: tuple[Figure, Figure], step: tuple[Figure, Figure]) -> float:
    """How much longer all CPU work took, as far as the loading and the step agree. Else 1."""
    if any(figure.cpu_share < MOSTLY for figure in (*loading, *step)):
        return 1.0
    low, high = sorted(after.value / before.value for before, after in (loading, step))
    shared = low if low > CORE_DRIFT else high if high < 1 / CORE_DRIFT else 1.0
    return shared if 1 / MOST_PACE <= shared <= MOST_PACE else 1.0
