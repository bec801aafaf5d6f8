"""Chooses a stream's settings as each epoch begins. In mid-epoch, its workers hold its position."""

from operator import attrgetter
from typing import Any

from torch.utils.data import DataLoader

from autotune.checks.worker_reads import WorkerReads
from autotune.live.announce import say
from autotune.live.first_workers import workers_to_fill
from autotune.live.stream_checks import Epoch, check_count, check_reads, other_count, samples_repeat
from autotune.live.stream_watch import StreamAsChecked, StreamWatch, held_iterator
from autotune.live.tuner import LiveTuner
from autotune.live.watch import Diverged
from autotune.machine.ranks import is_lead_rank
from autotune.schema.records import Finding, Settings, Timing, Trial
from autotune.state.walk import ReadWalk
from search_spaces import SearchSpace
from search_spaces.space import PRESETS

UNTIL_AN_EPOCH_ENDS = (
    "a stream changes them only after a whole epoch in which the loop waits for it, and more"
    " workers would find a core"
)
ASK = "To have its workers tuned anyway, ask for a range, as with --set num_workers=0..8"
MAX_CHECKS = 5  # of worker counts, between two epochs
_ORDER = (
    "With another worker count, this stream gives its samples in another order, and its partial"
    " batches fall elsewhere. To keep the order, set num_workers=keep in the space."
)


class StreamTuning:
    """What is known of one stream. It is handed its tuner, which keeps it."""

    def __init__(self) -> None:
        self.own_epoch: Epoch | None = None  # the latest with the user's settings
        self.counted: set[int] = set()  # worker counts that have had a whole epoch
        self.samples_repeat = False  # so that those which the loop has had can be told by content
        self._cleared: set[int] = set()
        self._as_cleared: StreamAsChecked | None = None
        self._saved = 0.0  # seconds of waiting, by other counts, less those of their checks
        self._awaits_own_epoch = False
        self._watch: StreamWatch | None = None  # of the last pass
        self._codes: frozenset[object] = frozenset()  # that reads ran when they were checked

    def settings_for(self, loader: DataLoader, tuner: LiveTuner) -> Settings:
        """For the pass that begins."""
        try:
            if tuner.is_configured:
                return self._configured(loader, tuner)
            if tuner.why_untuned == UNTIL_AN_EPOCH_ENDS:
                if self.own_epoch and tuner.trials and may_be_tuned(tuner):
                    self.begin_tuning(loader, tuner, tuner.trials[-1])
            elif not tuner.why_untuned:
                self._hold_to_what_was_checked(loader, tuner)
            if self._awaits_own_epoch:
                return tuner.given
            if not tuner.why_untuned and tuner.is_disposable:
                tuner.start_round_if_due()
            self._clear_wanted(loader, tuner)
        except Diverged as error:
            self._stop(tuner, error)
        if tuner.why_untuned:
            return tuner.given
        if max(1, tuner.wanted.num_workers) != max(1, tuner.given.num_workers):
            self._tell_of_the_order(tuner)
        return tuner.wanted

    def _configured(self, loader: DataLoader, tuner: Any) -> Settings:
        """A config's count is checked before the first epoch."""
        if tuner.why_untuned == UNTIL_AN_EPOCH_ENDS:
            self._check(loader, tuner)
            self._clear(loader, tuner, tuner.configured)
            tuner.begin_with_the_config()
        elif not tuner.why_untuned:
            self._hold_to_what_was_checked(loader, tuner)
        return tuner.wanted

    def _clear(self, loader: DataLoader, tuner: LiveTuner, settings: Settings) -> None:
        if not self._is_cleared(loader, tuner, settings, []):
            raise Diverged("that many workers could change its samples")

    def _is_cleared(
        self, loader: DataLoader, tuner: LiveTuner, settings: Settings, alone: list[WorkerReads]
    ) -> bool:
        began = tuner.clock.now()
        if not (self._cleared and self._as_cleared):
            self._as_cleared = StreamAsChecked(loader)
        files = check_count(loader, tuner, settings.num_workers, self.own_epoch, alone)
        self._as_cleared.add_files(files)
        self._saved -= tuner.clock.now() - began
        if tuner.checks.clearance.permits(settings, tuner.given, tuner.given):
            self._cleared.add(settings.num_workers)
        return settings.num_workers in self._cleared

    def _check(self, loader: DataLoader, tuner: LiveTuner) -> None:
        check_reads(loader, tuner)
        self._codes = frozenset(ReadWalk(loader).code.codes)
        self._hold_to_what_was_checked(loader, tuner)
        if not tuner.given.num_workers and (kind := held_iterator(loader)):
            raise Diverged(f"the stream keeps its position in a {kind}")
        self.samples_repeat = samples_repeat(loader, tuner)
        if not (self.samples_repeat or has_asked_for_workers(tuner)):
            raise Diverged(f"its samples could not be found again if a worker failed. {ASK}")

    def begin_tuning(self, loader: DataLoader, tuner: LiveTuner, own: Trial) -> None:
        """`own` has timed the user's settings."""
        try:
            self._check(loader, tuner)
        except Diverged as error:
            return self._stop(tuner, error, own)
        tuner.learn_again(own, reopens=True)

    def note_pass(self, watch: StreamWatch | None) -> None:
        self._watch = watch

    def note_epoch(self, tuner: LiveTuner, settings: Settings, epoch: Epoch) -> None:
        own, workers = self.own_epoch, settings.num_workers
        is_new = workers not in self.counted
        self.counted.add(workers)
        self._saved += own.waited - epoch.waited if own and settings != tuner.given else 0.0
        if settings == tuner.given and (is_new or epoch.samples):
            self.own_epoch, self._awaits_own_epoch = epoch, False
            tuner.note_workload(samples=epoch.samples, batches=epoch.batches)
        elif own and own.samples and epoch.samples:
            if epoch.samples != own.samples:
                change = f"{epoch.samples:,} samples an epoch, not {own.samples:,}"
                why = f"other workers gave {change}"
                self._stop(tuner, Diverged(why, other_count(workers, change)))

    def _hold_to_what_was_checked(self, loader: DataLoader, tuner: LiveTuner) -> None:
        if self._watch and (objection := self._watch.objection(tuner.checks.known_writes)):
            raise objection
        if not self._codes.issuperset(ReadWalk(loader).code.codes):
            raise Diverged("its reads now run code that was not checked with workers")
        if not (then := self._as_cleared):
            return
        has_other_data = then.has_other_data(loader)
        if has_other_data and self.own_epoch and not tuner.is_disposable:
            # Only an epoch with the user's workers shows what another count must give now.
            self._cleared, self._as_cleared = set(), StreamAsChecked(loader, then.files)
            self.counted, self._awaits_own_epoch = set(), True
        elif has_other_data or then.may_have_changed():
            self._clear_again(loader, tuner)

    def _clear_again(self, loader: DataLoader, tuner: LiveTuner) -> None:
        """The stream may now split its data in another way, as with a shuffle that is turned on."""
        self._cleared = set()
        if self._awaits_own_epoch or max(1, tuner.wanted.num_workers) == max(
            1, tuner.given.num_workers
        ):
            return
        if self._saved < -tuner.policy.lost_to_stream_checks:
            raise Diverged("the loop changes the stream, and checking it each time takes too long")
        self._clear(loader, tuner, tuner.wanted)

    def _clear_wanted(self, loader: DataLoader, tuner: LiveTuner) -> None:
        """Leaves `wanted` at a count that the checks have passed, or at the user's own."""
        given, alone = tuner.given, list[WorkerReads]()
        for _ in range(MAX_CHECKS):
            workers = tuner.wanted.num_workers
            if workers == given.num_workers or workers in self._cleared:
                return
            self._is_cleared(loader, tuner, tuner.wanted, alone)
            tuner.learn_again(tuner.trials[-1], reopens=True)  # now with what a worker takes
        if tuner.wanted.num_workers not in self._cleared:
            tuner.stay()

    def _stop(self, tuner: LiveTuner, error: Diverged, own: Trial | None = None) -> None:
        if tuner.passes.in_use != tuner.given:
            say(f"going back to your loader's own settings: {error}")
        own = own or next((t for t in tuner.trials[::-1] if t.settings == tuner.given), None)
        tuner.checks.clearance.add(error.clearance)
        tuner.stop_tuning(str(error), for_safety=True)
        if own:  # the program may end before they have run again
            tuner.learn_again(own)

    def _tell_of_the_order(self, tuner: LiveTuner) -> None:
        finding = Finding("stream-order", _ORDER)
        if finding not in tuner.checks.clearance.findings:
            if is_lead_rank() and not tuner.settled:
                say("tuning a stream's workers between epochs, so the order of its samples changes")
            tuner.add_finding(finding)


def has_asked_for_workers(tuner: LiveTuner) -> bool:
    """A preset's choice is not the user's."""
    space, queue_of = tuner.space, attrgetter("num_workers", "prefetch_factor")
    is_a_presets = queue_of(space) in [queue_of(SearchSpace.of(name)) for name in PRESETS]
    is_asked = space.num_workers not in ("keep", "auto") and not is_a_presets
    return is_asked or tuner.is_configured or tuner.is_disposable


def why_no_other_count(loader: DataLoader, tuner: LiveTuner) -> str | None:
    if tuner.is_exact:
        return "another worker count would change the order of a stream"
    if loader.num_workers or has_asked_for_workers(tuner):
        return None
    return f"a stream's workers would lag behind the changes that the loop makes. {ASK}"


def may_be_tuned(tuner: LiveTuner) -> bool:
    """Now or later. A stream that other workers would not speed up is not worth its checks."""
    if tuner.why_untuned != UNTIL_AN_EPOCH_ENDS:
        return not tuner.why_untuned
    return all(trial.timing and _could_gain(trial.timing, tuner) for trial in tuner.trials)


def _could_gain(timing: Timing, tuner: LiveTuner) -> bool:
    is_known = timing.reads and tuner.given.num_workers and not has_asked_for_workers(tuner)
    is_full = (
        is_known and workers_to_fill(tuner.limits.cores, timing.reads) <= tuner.given.num_workers
    )
    return timing.waiting > tuner.policy.idle_waiting and not is_full
