"""`tune`: wiring only."""

from __future__ import annotations

import importlib
import multiprocessing
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal

from autotune.cache import read_entry, write_entry
from autotune.errors import UnguardedScriptError
from autotune.loaders import rng
from autotune.loaders.source import open_source
from autotune.machine.clock import SYSTEM_CLOCK
from autotune.machine.device import DeviceName
from autotune.machine.limits import read_limits
from autotune.machine.rank_group import RankGroup
from autotune.result import Result
from autotune.schema.arguments import parse_memory_limit, parse_seconds, parse_space
from autotune.schema.files import PathLike
from autotune.search.policy import DEFAULT_POLICY, SearchPolicy
from autotune.step.state import TrainingState, has_state_dict
from autotune.tuning.request import Request, read_preserve
from search_spaces import SearchSpace

if TYPE_CHECKING:
    from optuna.samplers import BaseSampler

MIN_RANK_PATIENCE = 10.0  # seconds


def tune(
    source: Any,
    step: Callable[[Any], object] | None = None,
    *,
    step_time: float | str | None = None,
    space: SearchSpace | Mapping[str, object] | PathLike | None = None,
    time_budget: float | str = 120,
    memory_limit: int | str | None = None,
    device: DeviceName = None,
    loader_kwargs: Mapping[str, Any] | None = None,
    run_step: Literal["auto", "child", "here"] = "auto",
    preserve: Any = (),
    ranks_per_node: int | None = None,
    cache: PathLike | None = None,
    cache_key: str | None = None,
    optuna_sampler: BaseSampler | None = None,
    seed: int = 0,
    progress: bool | None = None,
    static_data: bool = False,
    keep_dir: PathLike | None = None,
    _policy: SearchPolicy = DEFAULT_POLICY,
) -> Result:
    """Find the best settings for a DataLoader, by timing it with `step`.

    Args:
        source: A DataLoader, a Dataset, or a function of the knobs that returns a DataLoader.
        step: `step(batch)`, one training step. Its model, optimizer and RNGs are restored.
        step_time: In place of `step`, the seconds that one takes.
        space: A SearchSpace, a preset's name, a TOML file, or a dict of knobs.
        time_budget: The longest that tuning may take: seconds, or "2m".
        memory_limit: The host memory that loading may add: bytes, or "8GiB".
        device: Where batches go. By default the step's device, else the current accelerator.
        loader_kwargs: For a Dataset, more DataLoader arguments.
        run_step: Whether the step runs in each forked trial ("child") or in this process ("here").
        preserve: More to restore: objects with `state_dict`, or context managers.
        ranks_per_node: Tune ahead of a job with that many ranks on each node.
        cache: A folder of results. A matching one is returned without tuning.
        cache_key: Tells apart jobs that look alike to the cache.
        optuna_sampler: An Optuna sampler, in place of the built-in one.
        seed: Seeds the trials. Your own random state is left as it was.
        progress: False is silent.
        static_data: Your word that files and remote objects do not change during the run.
        keep_dir: A folder in which decoded data is kept, so that the next run starts warm.

    Raises:
        TuneError: With the cause and the fix.
    """
    started = SYSTEM_CLOCK.now()
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise UnguardedScriptError(
            "A new worker process ran autotune.tune() again as it imported your script. Put the"
            ' call under `if __name__ == "__main__":`, as any workers need with this start method.'
        )
    with rng.keeping_states(rng.global_generators()):
        preserved, searched = read_preserve(preserve), parse_space(space, static_data, keep_dir)
        opened = open_source(source, loader_kwargs)
        request = Request(
            source=opened,
            step=step,
            step_time=None if step_time is None else parse_seconds(step_time, "step_time"),
            state=TrainingState(step, preserved, opened.loader),
            contexts=tuple(item for item in preserved if not has_state_dict(item)),
            space=searched,
            budget=parse_seconds(time_budget, "time_budget"),
            memory_limit=parse_memory_limit(memory_limit) or searched.memory_limit,
            device=device,
            run_step=run_step,
            ranks_per_node=ranks_per_node,
            sampler=optuna_sampler,
            seed=seed,
            policy=_policy,
            clock=SYSTEM_CLOCK,
            started=started,
        )
        group = RankGroup(max(MIN_RANK_PATIENCE, request.budget), request.clock)
        try:
            limits = read_limits(request.memory_limit, ranks_per_node or group.ranks_on_node())
            entry = None if cache is None else request.cache_entry(cache, cache_key, limits.ranks)
            entry = None if group.rank else entry
            run = group.exchange(read_entry(entry, limits) if entry else None)[0]
            reads = None
            if run is None:
                run, reads = _session().run_session(request, group, limits, progress)
                if entry:
                    write_entry(entry, run)
        finally:
            group.leave()
    return Result(run, request.source, reads)


def _session() -> ModuleType:
    """Imported late, as a cached result needs no Optuna. And on a thread: Optuna keeps the errors
    of its optional imports, whose frames would keep the caller's loader and model alive."""
    with rng.keeping_states(rng.global_generators()), ThreadPoolExecutor(1) as pool:  # rich draws
        return pool.submit(importlib.import_module, "autotune.tuning.session").result()
