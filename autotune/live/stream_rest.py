"""The rest of a stream's epoch, after a worker that the user did not ask for has failed.

Only the workers knew how far the stream had come. So it is read again with the user's settings,
and the samples that the loop has had are left out.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from torch.utils.data import DataLoader
from xxhash import xxh3_64_intdigest

from autotune.loaders.batches import digest
from autotune.loaders.rebuild import stock_copy
from autotune.loaders.torch_internals import stock_iterator


class Counted(NamedTuple):
    batch: object
    size: int
    marks: Sequence[int] = ()  # one for each sample, by its content


def counted(collate: Callable[[Any], object], with_marks: bool, samples: list[object]) -> Counted:
    """A `collate_fn`. The user's may empty the list, or change the samples."""
    size, marks = len(samples), list(map(_mark_of, samples)) if with_marks else ()
    return Counted(collate(samples), size, marks)


def rest_of(loader: DataLoader, had: Iterable[int]) -> Iterator[Counted]:
    raw, left_out = stock_copy(loader), Counter(had)
    vars(raw).update(collate_fn=_marked, pin_memory=False)

    def new_samples() -> Iterator[object]:
        for mark, sample in chain.from_iterable(stock_iterator(raw)):
            if left_out[mark] > 0:
                left_out[mark] -= 1
            else:
                yield sample

    samples = new_samples()
    while some := list(islice(samples, loader.batch_size)):
        if len(some) == loader.batch_size or not loader.drop_last:
            yield counted(loader.collate_fn, False, some)


def _marked(samples: list[object]) -> list[tuple[int, object]]:
    return [(_mark_of(sample), sample) for sample in samples]


def _mark_of(sample: object) -> int:
    return xxh3_64_intdigest(b"".join(digest(sample).values()))
