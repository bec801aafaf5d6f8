"""A tuner that searches nothing: it holds a saved config's settings to the checks and the watch."""

from __future__ import annotations

from collections.abc import Callable

from torch.utils.data import DataLoader

from autotune.live.announce import say
from autotune.live.stream_tuning import UNTIL_AN_EPOCH_ENDS
from autotune.live.tuner import LiveTuner
from autotune.loaders.index_plan import IndexPlan
from autotune.machine.ranks import is_lead_rank
from autotune.schema.records import Effort, Settings, Trial, Workload
from autotune.state.walk import ReadWalk
from search_spaces import SearchSpace


class ConfiguredTuner(LiveTuner):
    is_configured = True

    def __init__(
        self, space: SearchSpace, workers: Settings, exact: bool, adds_persistence: bool
    ) -> None:
        """`space` has the shortcuts, and `workers` the count and the prefetch."""
        super().__init__(None, None, space=space, exact=exact)
        self._workers, self.restarts_on_a_change = workers, adds_persistence

    def start(self, loader: DataLoader, workload: Workload, why_untuned: str | None) -> None:
        super().start(loader, workload, why_untuned)
        self.settled, count = True, self._workers.num_workers
        self.configured = self.given.change(
            num_workers=count, prefetch_factor=self._workers.prefetch_factor
        )
        if not why_untuned:
            self.wanted = self.configured
        elif why_untuned != UNTIL_AN_EPOCH_ENDS:
            self._say_why(why_untuned)

    def begin_with_the_config(self) -> None:
        """For a stream that has passed its checks."""
        self.why_untuned, self.wanted = None, self.configured

    def run_preflight(
        self, loader: DataLoader, plan: Callable[[], IndexPlan], walk: ReadWalk
    ) -> None:
        is_first = self.checks.probe is None
        super().run_preflight(loader, plan, walk)
        found, is_asked = self.workload.shortcuts, self.space.sample_cache == (True,)
        if is_first and is_asked and found and not found.cut and is_lead_rank():
            why = found.why_no_cache or "its reads are now cached in another way, or need none"
            say(f"the sample cache is off: {why}")

    def stop_tuning(self, why: str, for_safety: bool = False) -> None:
        is_said = self.passes.in_use not in (None, self.given)  # as it goes back
        super().stop_tuning(why, for_safety)
        self.settled = True
        if not is_said:
            self._say_why(why)
        for finding in self.checks.clearance.findings if is_lead_rank() else ():
            say(f"{finding.code}: {finding.message}")

    def _say_why(self, why: str) -> None:
        if is_lead_rank():
            say(f"{self.fingerprint.dataset} keeps its own workers after all: {why}")

    def effort_for(self, settings: Settings) -> Effort | None:
        return None

    def learn(self, trial: Trial) -> None:
        pass

    def start_over(self) -> None:
        pass
