"""The iterator of an adaptive loader: one order an epoch, loaded in segments."""

import logging
import math
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import torch
from torch.utils.data import DataLoader

from autotune.checks.crossing import stale_workers
from autotune.engine.order import END, EpochOrder
from autotune.engine.seeding import BatchSeeds, generators_of
from autotune.live.forwarding import Forwarding, give_up, guarded
from autotune.live.loop_meter import LoopMeter
from autotune.live.segment import Epoch, Segment
from autotune.live.stopwatch import TimedEpoch
from autotune.live.tuner import LiveTuner
from autotune.live.watch import Diverged, OrderDiverged, Outdated, WorkersCopy
from autotune.loaders.batches import size_of
from autotune.loaders.describe import length_of
from autotune.loaders.index_plan import Entry, IndexPlan
from autotune.loaders.rebuild import stock_copy
from autotune.loaders.torch_internals import Restartable, fetcher_of, index_sampler
from autotune.machine.ranks import this_rank
from autotune.platform.signal_errors import is_from_a_signal_handler
from autotune.schema.records import Settings
from autotune.schema.wording import describe_settings
from autotune.state.walk import ReadWalk
from autotune.state.writes import is_any_unloaded

log = logging.getLogger(__name__)

# Workers start anew where a file has changed: this often at once, and once in so many batches.
RELOADS, RELOAD_EVERY = 2, 50
SIZED_EVERY = 8  # batches, to notice that they have grown
LOOK_EVERY = 4  # batches, at whether checks that were put off should begin
LAP = 1.1  # times the rows, after which a pass has gone through the data, padding and all
STUCK_PATIENCE = 0.3  # seconds for workers to end, where one is known to hang


class Epochs(Forwarding, Restartable):
    """Uses the sampler and the random generators exactly as torch's own iterator would."""

    def __init__(self, loader: DataLoader, tuner: LiveTuner) -> None:
        super().__init__(tuner)
        self._number = -1
        self._segments: deque[Segment] = deque()  # the first delivers; a second is starting
        self._workers_copy: WorkersCopy | None = None
        indices = iter(index_sampler(loader))
        self._base_seeds = (loader.generator or torch.default_generator).clone_state()
        torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
        self.restart(loader, indices)

    def restart(self, loader: DataLoader, indices: Iterator[Entry] | None = None) -> None:
        sampler, self._number = index_sampler(loader), self._number + 1
        if indices is None or loader.num_workers:
            indices = iter(sampler)
        order = EpochOrder(sampler, indices, self._tuner.given.queued)
        # A copy: the loader may hold this iterator, and a cycle would keep workers alive.
        loader_copy = stock_copy(loader)
        new_watch = partial(self._tuner.new_watch, loader_copy)
        self._epoch = Epoch(loader_copy, order, self._base_seeds, self._number, new_watch)
        self._delivered, self._got, self._reloads = 0, 0.0, 0
        self._counted_until = self._tuner.clock.now()
        self._tuner.rebuilds.note(loader, self._is_open)
        self._sums, self._samples = self._tuner.time.sums, 0  # before this epoch, and in it
        self._lap = self._lap_end = LAP * (length_of(loader.dataset) or math.inf)
        self._in_steps, self._others = 0.0, 0.0  # and that clock, at the first batch
        self._ran_with: set[tuple[Settings | None, int]] = set()
        self._meter: LoopMeter | None = None
        self._own_batches = 0  # that the pass begins with, under the user's settings
        self._begun = self._has_ended = self._awaits_verdict = False
        self._is_torn = False  # by Ctrl-C or a signal handler, which the loop may catch
        if loader.num_workers:
            order.ask(-1)
            self._begin()

    def __len__(self) -> int:
        return len(self._epoch.loader)

    def _is_open(self) -> bool:
        return not self._has_ended and self._delivered != self._tuner.workload.batches

    def _begin(self) -> None:
        tuner, epoch, self._begun = self._tuner, self._epoch, True
        self._own_batches = tuner.policy.brief_batches + 1 if tuner.begin_epoch() else 0
        self._pass = tuner.passes.count
        epoch.salt, epoch.is_exact = hash((this_rank(), tuner.passes.count)), tuner.is_exact
        kept = self._segments.pop() if self._segments else None
        while self._segments:
            self._segments.pop().stop()
        with guarded(tuner):
            if tuner.head_start and tuner.head_start.is_verdict_due(tuner):
                in_effect = tuner.end_head_start()
                if kept:
                    kept.settings = in_effect or kept.settings
            if kept and self._keeps(kept):
                tuner.refresh_shortcuts(epoch.loader, keeps_workers=True)
                epoch.is_seeded, epoch.reads = tuner.is_seeded, tuner.shortcuts.reads
                self._segments.append(kept)
                kept.restart(epoch)
                return self._deliver_from(kept)
        if kept:
            kept.stop()
        self._segments.clear()
        may_have_grown = False
        with guarded(tuner):
            walk = self._check(0)
            tuner.refresh_shortcuts(epoch.loader)
            epoch.reads = tuner.shortcuts.reads
            if tuner.given.num_workers and tuner.is_seeded and not tuner.is_exact:
                self._workers_copy = self._copy_of_new_workers()
            elif tuner.is_seeded and not tuner.given.num_workers:
                epoch.seeds = BatchSeeds(generators_of(walk.generators))
                epoch.reads_are_random = tuner.passes.reads_are_random or bool(tuner.why_untuned)
                epoch.draws_natively = bool(walk.native_draws)
                # Added workers would load it anew, and might find another version.
                if is_any_unloaded(walk, tuner.checks.loaded_once):
                    self._own_batches = max(1, self._own_batches)
            epoch.is_seeded = tuner.is_seeded
            may_have_grown = not self._keeps_its_workers and tuner.may_have_outgrown_memory(walk)
        if self._own_batches:
            self._deliver_from(self._start(tuner.given))
        elif may_have_grown:  # one batch is loaded, and sized, before a queue of them is
            alone = self._start(tuner.wanted.change(num_workers=1, prefetch_factor=1))
            alone.feed.is_open = alone.settings == tuner.wanted
            self._deliver_from(alone)
        else:
            self._deliver_from(self._start(tuner.settings_to_begin_with()))

    def _copy_of_new_workers(self) -> WorkersCopy:
        tuner, loader = self._tuner, self._epoch.loader
        if tuner.head_start and tuner.head_start.loader is loader:
            return tuner.head_start.copy
        return WorkersCopy(ReadWalk(loader, whole=True), tuner.seconds_at_stake())

    def _keeps(self, persistent: Segment) -> bool:
        tuner = self._tuner
        is_wanted = persistent.settings == tuner.wanted or not tuner.repays_a_switch(None)
        if tuner.restarts_on_a_change and self._workers_copy:
            return is_wanted and not (self._workers_copy.is_blind or self._workers_copy.changed())
        return self._dataset_has_moved_on() or is_wanted or self._keeps_its_workers

    @property
    def _keeps_its_workers(self) -> bool:
        """For as long as the user's own would run: new ones could draw or see something else."""
        is_blind = self._workers_copy is not None and self._workers_copy.is_blind
        return is_blind or (self._tuner.is_exact and self._tuner.given.num_workers > 0)

    def _dataset_has_moved_on(self) -> bool:
        """Then new workers would see another dataset than the user's own workers do."""
        paths = self._workers_copy.changed() if self._workers_copy else []
        if paths and self._tuner.given.persistent_workers:
            self._tuner.add_finding(stale_workers(paths))
            self._tuner.settle_on_what_runs()
        return bool(paths)

    def _check(self, position: int) -> ReadWalk:
        """Runs the preflight if it is due, and returns what reads use."""
        tuner, epoch = self._tuner, self._epoch
        walk = ReadWalk(epoch.loader)
        if tuner.needs_preflight(walk) and (position or epoch.order.expected(0) is not END):
            self._run_preflight(position, walk)
        return walk

    def _run_preflight(self, position: int, walk: ReadWalk) -> None:
        """Not on samples that the user's workers are reading, which might hide a first read."""
        epoch, ahead = self._epoch, position + self._tuner.given.queued
        self._tuner.run_preflight(
            epoch.loader, lambda: IndexPlan.of(epoch.loader, epoch.order.around(ahead)), walk
        )

    def _begin_checks_if_due(self) -> None:
        tuner, head = self._tuner, self._tuner.head_start
        if head and head.are_checks_due(tuner, self._segments[0].reads):
            self._run_preflight(self._delivered, ReadWalk(self._epoch.loader))

    def _take_verdict(self) -> None:
        """In mid-epoch. It may have come in while another pass ran."""
        tuner, epoch, segment = self._tuner, self._epoch, self._segments[0]
        in_effect: Settings | None = segment.settings
        with guarded(tuner):
            if tuner.head_start:
                if not tuner.head_start.is_verdict_due(tuner):
                    return (
                        self._begin_checks_if_due() if self._delivered % LOOK_EVERY == 1 else None
                    )
                if self._meter and not tuner.is_idle:
                    self._learn(epoch_ended=False)
                in_effect = tuner.end_head_start()
                tuner.shortcuts.begin_epoch(epoch.loader, keeps_workers=False)
                segment.settings = in_effect or segment.settings
            else:
                in_effect = None if tuner.shortcuts.knobs else in_effect
            epoch.reads = tuner.shortcuts.reads
        self._awaits_verdict, meter = False, self._meter
        if not self._own_batches:
            self._switch(even_to_the_same=in_effect is None)
        if segment is self._segments[0] and segment.feed.is_open:
            self._deliver_from(segment, meter)
        else:
            self._meter = None

    def _start(self, settings: Settings) -> Segment:
        """After the segments that there are."""
        position = self._segments[-1].feed.end if self._segments else self._delivered
        self._epoch.open_untuned = self._tuner.open_untuned if self._tuner.is_unchecked else None
        segment = Segment(self._epoch, settings, position, self._tuner.auditor)
        try:
            segment.start(self._tuner.is_measuring)
        except Exception as error:
            if segment.is_users or is_from_a_signal_handler(error):
                raise
            return self._fall_back(error, segment)
        log.debug("loading with %s from batch %d", describe_settings(settings), position)
        self._segments.append(segment)
        return segment

    def _fall_back(self, error: Exception, *failed: Segment) -> Segment:
        """Whatever was requested and not delivered is requested again, with the user's settings."""
        give_up(self._tuner, error)
        segments = [*self._segments, *failed]
        self._segments.clear()
        for segment in segments:
            segment.stop(*[STUCK_PATIENCE] if getattr(error, "is_stuck", False) else [])
        self._epoch.order.drop_forecast()
        self._epoch.reads_are_random = True  # so that nothing is read twice
        return self._start(self._tuner.given)

    def _deliver_from(self, segment: Segment, meter: LoopMeter | None = None) -> None:
        """`meter` is one that is measuring it already."""
        tuner, epoch = self._tuner, self._epoch
        self._batches, self._meter, self._got = segment.batches, None, 0.0
        tuner.passes.in_use = segment.settings
        has_more_knobs = tuner.head_start and tuner.shortcuts.untuned_knobs
        self._ran_with.add((None if has_more_knobs else segment.settings, tuner.retunes))
        self._awaits_verdict |= tuner.head_start is not None
        if meter:
            self._meter, meter.settings, meter.workload = meter, segment.settings, tuner.workload
        elif effort := tuner.effort_for(segment.settings):
            whole_epoch = not self._delivered
            self._meter = LoopMeter.of(tuner, segment.settings, segment, whole_epoch, effort)
        if epoch.seeds and not segment.settings.num_workers:
            # What the loop does while there are no workers says whether there may be some.
            is_open, epoch.watch = tuner.is_measuring and not tuner.is_unchecked, None
            is_open &= not tuner.why_untuned
            with guarded(tuner), suppress(Diverged):  # which is said once workers are wanted
                epoch.watch = epoch.new_watch() if is_open else None

    def _next(self) -> object:
        tuner = self._tuner
        if self._delivered:
            self._in_steps += tuner.clock.now() - self._counted_until
        else:
            self._others = tuner.time.in_other_loaders()
        self._epoch.order.ask(self._delivered)
        if not self._begun:
            self._begin()
        if self._awaits_verdict and self._delivered and self._segments and not self._has_ended:
            self._take_verdict()
        if self._meter and self._meter.is_done():
            self._learn(epoch_ended=False)
        asked = tuner.clock.now()
        batch = self._take()
        # A loop that knows the length never asks past the end.
        if self._meter and self._delivered == tuner.workload.batches:
            self._learn(epoch_ended=not self._meter.is_usable)
        if 0 < self._own_batches <= self._delivered:
            self._own_batches = 0
            with guarded(tuner):
                tuner.shrinks_for(size_of(batch).bytes)
            self._switch(even_to_the_same=tuner.wanted != self._segments[0].settings)
        if self._delivered % SIZED_EVERY == 1 and self._segments[0].settings != tuner.given:
            self._hold_to_memory(batch)
        if (self._samples or self._delivered) > self._lap_end and not self._meter:
            self._begin_another_lap()
        drift, before, self._got = tuner.drift, self._got, tuner.clock.now()
        tuner.time.add_batch(self._got - asked, self._got - self._counted_until)
        self._counted_until = self._got
        if self._delivered == tuner.workload.batches:
            self._time_the_epoch(0.0)
        if (
            drift
            and before
            and not self._meter
            and drift.add(self._got - asked, self._got - before)
        ):
            if drift.is_lasting:
                tuner.start_over()
            with guarded(tuner):
                tuner.estimate_shortcuts(self._epoch.loader)
                tuner.start_round_if_due()
                tuner.reporter.update(tuner)
            self._switch(even_to_the_same=drift.is_lasting)
        return batch

    def _begin_another_lap(self) -> None:
        """An endless sampler fills a cache within its only pass."""
        tuner, segment, is_outdated = self._tuner, self._segments[0], False
        self._lap_end += self._lap
        tuner.passes.begin_another_lap()
        found = tuner.workload.shortcuts
        with guarded(tuner):
            if found and found.is_filling:
                is_outdated = tuner.starts_over_for_the_cache(self._epoch.loader)
        if is_outdated:
            self._switch(even_to_the_same=True)
        if segment.feed.is_open and (is_outdated or tuner.head_start):
            segment.time_from_now()
            self._deliver_from(segment)

    def _next_in_a_fork(self) -> object:
        order = self._epoch.order
        order.ask(self._delivered)
        if (entry := order.expected(self._delivered)) is END:
            order.finish()
            raise StopIteration
        self._delivered += 1
        return fetcher_of(self._epoch.loader).fetch(entry)

    def _hold_to_memory(self, batch: object) -> None:
        tuner, last = self._tuner, self._segments[-1]
        with guarded(tuner):
            if tuner.shrinks_for(size_of(batch).bytes):
                self._meter = None
                self._switch()
        if not last.feed.is_open and self._delivered == 1 and last is self._segments[-1]:
            self._start_following()  # before the loop can change the dataset

    def _take(self) -> object:
        while self._is_torn and self._segments:
            self._segments.pop().stop()
        self._is_torn = False
        if not self._segments:
            self._deliver_from(self._start(self._tuner.wanted))
        while True:
            segment = self._segments[0]
            try:
                batch = self._meter.take(segment) if self._meter else next(segment)
            except StopIteration:
                if segment.feed.is_open:
                    self._end()
                    raise
                self._segments.popleft().stop()
                following = self._segments[0] if self._segments else self._start(self._tuner.wanted)
                self._deliver_from(following)
            except BaseException as error:
                if not isinstance(error, Exception) or is_from_a_signal_handler(error):
                    self._is_torn = not segment.is_users  # torch may have lost a batch in transit
                    if not segment.settings.num_workers:
                        self._count(segment)
                    raise
                if isinstance(error, OrderDiverged) and (
                    self._dataset_has_moved_on() or self._keeps_its_workers
                ):
                    self._ask_the_same_workers_again(error)
                    continue
                if isinstance(error, Outdated) and self._may_reload():
                    self._is_torn = True
                    return self._take()
                if isinstance(error, Diverged) or not segment.is_users:
                    self._deliver_from(self._fall_back(error))
                    continue
                self._count(segment)  # the loop may catch it, and go on with the next
                raise
            else:
                self._count(segment)
                return batch

    def _may_reload(self) -> bool:
        self._reloads += 1
        self._epoch.order.drop_forecast()
        return self._reloads <= RELOADS + self._delivered // RELOAD_EVERY

    def _ask_the_same_workers_again(self, error: Diverged) -> None:
        """Only they still have the copy of the dataset that the user's own workers would have."""
        if not self._tuner.why_untuned:
            give_up(self._tuner, error)
        while len(self._segments) > 1:
            self._segments.pop().stop()
        self._epoch.order.drop_forecast()
        self._segments[0].restart(self._epoch, self._delivered)
        self._meter = None

    def _count(self, segment: Segment) -> None:
        if self._epoch.loader.batch_sampler is not None and segment.feed.pending:
            self._samples += length_of(segment.feed.pending[0]) or 0
        segment.feed.delivered()
        self._delivered += 1
        self._tuner.passes.note_delivered(self._delivered)
        self._tuner.passes.reads_are_random |= self._epoch.reads_are_random

    def _time_the_epoch(self, last_step: float) -> None:
        tuner = self._tuner
        stretch = tuner.time.sums.since(self._sums)
        if stretch.batches != self._delivered or self._pass != tuner.passes.count:
            return  # another pass of this loader ran meanwhile
        tuner.passes.note_whole()
        (settings, tuning), *others = self._ran_with
        seconds = stretch.seconds + last_step
        stretch = stretch._replace(seconds=seconds, waited=max(0.0, seconds - self._in_steps))
        waits = tuner.time.in_other_loaders() - self._others
        timed = TimedEpoch(
            stretch, self._samples or None, None if others else settings, tuning, waits
        )
        tuner.stopwatch.note(self._pass, timed)

    def _end(self) -> None:
        if self._has_ended:
            return
        self._has_ended = True
        self._epoch.watch = None  # it holds on to what the script may now replace
        self._time_the_epoch(self._tuner.clock.now() - self._counted_until)
        self._learn(epoch_ended=True)
        with guarded(self._tuner):
            self._tuner.estimate_shortcuts(self._epoch.loader)
            self._tuner.reporter.update(
                self._tuner, afresh=not self._pass & (self._pass - 1)
            )  # ever more rarely
        self._epoch.order.finish()

    def _learn(self, epoch_ended: bool) -> None:
        meter, self._meter = self._meter, None
        with guarded(self._tuner):
            if meter and (trial := meter.trial(epoch_ended)):
                self._tuner.learn(trial)
                self._begin_checks_if_due()
        if not epoch_ended:
            self._switch()
        if not (self._tuner.is_measuring or any(s.settings.num_workers for s in self._segments)):
            self._epoch.watch = None

    def _switch(self, even_to_the_same: bool = False) -> None:
        """Give the current workers no more indices. Start the next ones now, if memory allows."""
        if not self._segments or self._keeps_its_workers:
            return
        tuner, feed = self._tuner, self._segments[0].feed
        batches = tuner.workload.batches
        left = batches and max(0, batches - feed.end)
        differs = tuner.wanted != self._segments[0].settings and tuner.repays_a_switch(left)
        if not feed.is_open or feed.is_used_up or left == 0 or not (differs or even_to_the_same):
            return
        with guarded(tuner):
            if self._dataset_has_moved_on():
                return
            self._check(self._delivered)
        feed.is_open = False
        if tuner.price.may_overlap and tuner.wanted.num_workers:
            self._start_following()
        elif tuner.given.num_workers:  # at once, since the loop may be about to change the dataset
            self._segments.pop().stop()
            self._start_following()

    def _start_following(self) -> None:
        if (following := self._start(self._tuner.wanted)) is self._segments[0]:
            self._deliver_from(following)
