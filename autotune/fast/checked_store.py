"""A store whose every record says which files and rows it was made of, and is a miss without."""

from __future__ import annotations

import pickle
import struct
from collections.abc import Sequence

from autotune.fast.store import ALIGNMENT, SampleStore
from autotune.state.trace import Inputs, Tracer

_LENGTH = struct.Struct("q8x")  # of the manifest, which comes before the record

New = tuple[int, int, bytes, Inputs]  # an index, a stamp, the record, and what its read used


class CheckedStore:
    def __init__(self, store: SampleStore, tracer: Tracer) -> None:
        self._store, self._tracer = store, tracer

    def get(self, index: int, stamp: int = 0) -> memoryview | None:
        if (entry := self._store.get(index, stamp)) is None:
            return None
        (length,) = _LENGTH.unpack_from(entry)
        if length:
            manifest, tracer = pickle.loads(entry[_LENGTH.size :]), self._tracer
            if tracer.changed_file(manifest) or tracer.changed_table(manifest):
                return None
            tracer.rely_on(manifest)
        return entry[_LENGTH.size + length :]

    def put(self, new: Sequence[New]) -> None:
        """Leaves out each read whose inputs could not all be checked again."""
        tracer, entries = self._tracer, []
        tracer.forget_signatures()
        for index, stamp, record, inputs in () if tracer.holds_too_many else new:
            manifest = tracer.manifest_of(inputs)
            if inputs.outside or inputs.effect or inputs.unchecked:
                continue
            if tracer.changed_file(manifest) or inputs.written_tables():
                continue
            written = pickle.dumps(manifest) if any(manifest) else b""
            written += bytes(-len(written) % ALIGNMENT)
            entries.append((index, stamp, [_LENGTH.pack(len(written)), written, record]))
        if entries:
            self._store.put(entries)
