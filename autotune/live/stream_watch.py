"""Whether a stream is still as its checks saw it, and may be read outside the training process."""

import inspect
import io
import weakref
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from types import FunctionType

from torch.utils.data import DataLoader

from autotune.checks import crossing
from autotune.checks.clearance import Clearance
from autotune.live.watch import Diverged, WorkersCopy, changed_by_loop
from autotune.loaders import rng
from autotune.loaders.describe import datasets_in
from autotune.loaders.patches import Call, class_slot, original_of, patched, to
from autotune.loaders.reachable import reachable
from autotune.schema.records import Finding, Settings
from autotune.state.files import Signature, settled_signature_of, signature_of
from autotune.state.probes import is_within, name_in
from autotune.state.snapshot import CHECK_SHARE, FREE_SECONDS, Snapshot
from autotune.state.values import are_equal
from autotune.state.walk import ReadWalk

SAVED_SECONDS = 2.0  # about what checking a count again takes

_asked_for_state: weakref.WeakSet[type] = weakref.WeakSet()
_notices: weakref.WeakValueDictionary[type, "_Notice"] = weakref.WeakValueDictionary()


class StreamWatch:
    """Follows one pass of a loader that the user gave no workers. Make it before the pass."""

    def __init__(self, loader: DataLoader) -> None:
        walk = ReadWalk(loader, whole=True)
        self._state: Snapshot | None = Snapshot(walk, with_shared=True, most_seconds=FREE_SECONDS)
        self._generators = rng.owned_generators(loader.dataset, loader.collate_fn)
        self._hashes = list(map(rng.state_hash, self._generators))
        self._kinds: list[type] = [type(dataset) for dataset in datasets_in(loader.dataset)]
        self._by_loop: set[str] = set()
        self._by_reads: set[str] = set()
        self._notices = [_notices.get(kind) or _Notice(kind) for kind in self._kinds]

    def before_read(self) -> None:
        self._by_loop.update(self._state.changes() if self._state else ())

    def after_read(self) -> None:
        # A library notes its position as it reads. Whether that matters, `objection` asks apart.
        self._by_reads.update(self._state.changes(only_users=True) if self._state else ())

    def end(self) -> None:
        """Lets go of the dataset, which the script may now replace."""
        self._state = None

    def objection(self, known_writes: Sequence[str]) -> Diverged | None:
        """`known_writes` are the paths that the checks let reads write."""
        if self._by_loop:
            return changed_by_loop(sorted(self._by_loop))
        if paths := sorted(path for path in self._by_reads if not is_within(path, known_writes)):
            why = f"reads write to {crossing.listed(paths)}, which workers would have copies of"
            return Diverged(why, crossing.lasting_writes(paths, Settings()))
        if self._hashes != list(map(rng.state_hash, self._generators)):
            message = (
                "The stream draws from a generator of its own. Workers would start from the same"
                " state of it in every epoch. Seed it from get_worker_info().seed in __iter__."
            )
            found = Clearance(findings=[Finding("repeated-augmentation", message)])
            return Diverged("workers would repeat its random draws", found)
        if any(kind in _asked_for_state for kind in self._kinds):
            return Diverged("the script saves the stream's position, which workers would hold")
        return None


class StreamAsChecked:
    def __init__(self, loader: DataLoader, files: Iterable[str] = ()) -> None:
        self._dataset, self.files = loader.dataset, dict[str, Signature]()
        self._copy = WorkersCopy(ReadWalk(loader, whole=True), SAVED_SECONDS)
        self.add_files(files)

    def add_files(self, paths: Iterable[str]) -> None:
        self.files = {path: settled_signature_of(path, waits=True) for path in paths} | self.files

    def has_other_data(self, loader: DataLoader) -> bool:
        """Than the number of its epoch. A script may build an equal stream for each pass."""
        is_same = loader.dataset is self._dataset or are_equal(
            self._dataset, loader.dataset, CHECK_SHARE * SAVED_SECONDS
        )
        return (
            not is_same
            or any("epoch" not in name_in(path).lower() for path in self._copy.changed())
            or any(signature_of(path) != then for path, then in self.files.items())
        )

    def may_have_changed(self) -> bool:
        return self._copy.is_blind or bool(self._copy.changed())


def held_iterator(loader: DataLoader) -> str | None:
    """The type of a running iterator in the dataset. Each epoch's workers would rewind it."""
    kinds = (type(value) for value in reachable(loader.dataset, width=16))
    running = (k for k in kinds if hasattr(k, "__next__") and not issubclass(k, io.IOBase))
    return next((kind.__name__ for kind in running), None)


class _LastingCall(Call):
    """It stands while the program's own code runs, whose imports are left alone."""

    __slots__ = ()


class _Notice:
    """Of calls to a class's `state_dict`, for as long as a watch holds it. Every Hugging Face
    stream has the method, so only a call shows that it matters."""

    def __init__(self, kind: type) -> None:
        usual, _notices[kind] = inspect.getattr_static(kind, "state_dict", None), self
        if not isinstance(usual := original_of(usual), FunctionType):
            return

        def noting(usual: FunctionType, /, *arguments: object, **options: object) -> object:
            _asked_for_state.add(kind)
            return usual(*arguments, **options)

        with suppress(TypeError), ExitStack() as stack:  # a class that is written in C
            stand_in = _LastingCall(usual, noting)
            stack.enter_context(patched([to(class_slot(kind, "state_dict"), stand_in)]))
            weakref.finalize(self, stack.pop_all().close)
