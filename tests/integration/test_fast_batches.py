"""The shortcuts change how samples are loaded, and never what they are."""

import array
import functools
import multiprocessing
import os
import random
import threading
import time

import fast_kit
import numpy as np
import pytest
import torch
from fast_kit import ALL, HALF, Compose, Data, Scale, as_stock, decode, fast, noise, reads_of
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset, get_worker_info

from autotune import LoaderConfig
from autotune.fast import codec
from kit import Rows, slow

WORKERS = pytest.mark.parametrize("num_workers", [0, 2])


class Owning:
    def __init__(self, generator):
        self.generator = generator

    def __call__(self, sample):
        return sample + self.generator.random()


class Loop(Data):
    def __init__(self, *transforms):
        super().__init__()
        self.transforms = list(transforms)

    def __getitem__(self, index):
        sample = self.read(index)
        for transform in self.transforms:
            sample = transform(sample)
        return sample


class TwoViews(Data):
    def __getitem__(self, index):
        sample = self.read(index)
        return {"views": [self.transform(sample), self.transform(sample).double() / 2], "i": index}


class GoesOn(Data):
    def __getitem__(self, index):
        return torch.cat([self.transform(self.read(index)), torch.rand(1)])


class Pair(Compose):
    def __call__(self, sample, label):
        return super().__call__(sample), label


class Unpacks(Data):
    def __init__(self, *transforms):
        super().__init__()
        self.transform = Pair(*transforms)

    def __getitem__(self, index):
        sample, label = self.transform(self.read(index), index)
        return sample, label


class Whole(Data):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


STAGES = [
    lambda: torch.sqrt,
    lambda: Scale(3),
    lambda: lambda sample: sample.mul_(2),
    lambda: lambda sample: sample.flip(0),
    lambda: noise,
    lambda: lambda sample: sample + random.random(),
    lambda: lambda sample: sample + np.random.rand(),
    lambda: lambda sample: sample + torch.rand(()) if sample[0] % 17 == 16 else sample,
    lambda: Owning(random.Random(1)),
    lambda: Owning(np.random.default_rng(1)),
    lambda: Compose(Scale(2), noise),
    lambda: nn.Sequential(nn.Tanh(), nn.Dropout()),
]
WRAPPERS = [
    lambda make: make(),
    lambda make: Subset(make(), list(range(47, 5, -1))),
    lambda make: ConcatDataset([make(), Subset(make(), range(9))]),
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("FAST_PIPELINES", 24))))
def test_any_pipeline_gives_the_stock_batches(seed):
    draw = random.Random(seed)
    stages, wrap = draw.choices(STAGES, k=draw.randint(1, 4)), draw.choice(WRAPPERS)
    kind = draw.choice([Data, Loop, TwoViews, GoesOn, Unpacks, Whole])
    workers = draw.choice([0, 0, 2])
    knobs = {**ALL, "read_threads": draw.choice([0, 4])}
    knobs["sample_cache_bytes"] = draw.choice([None, 8000])
    reads = as_stock(
        lambda: wrap(lambda: kind(*(stage() for stage in stages))),
        knobs=knobs,
        num_workers=workers,
        persistent_workers=bool(workers) and draw.random() < 0.5,
    )
    assert knobs["sample_cache_bytes"] or reads.hit_share > 0.4


@pytest.mark.parametrize("kind", [Data, Loop, TwoViews, Unpacks, Whole])
def test_the_cut_lies_before_the_first_random_step(kind):
    def shrink(sample):
        time.sleep(0.002)
        return sample[:4].clone()

    assert as_stock(lambda: kind(shrink, noise, torch.sqrt)).found.cut == "as it is before noise"


def test_a_read_with_no_pipeline_keeps_what_its_helper_returns():
    reads = as_stock(lambda: Rows(48, lambda index: decode(index)))
    assert reads.found.cut == "whole"
    assert as_stock(lambda: GoesOn(noise)).found.cut == "as GoesOn.read returns it"


def load_row(row):
    return decode(row["index"])


def load_and_shake(row):
    return noise(load_row(row))


class Slowly(Scale):
    def __call__(self, sample):
        return super().__call__(sample + decode(0))

    def at(self, index):
        return decode(index) * self.factor


class Calling(Data):
    @staticmethod
    def static(index, size):
        return torch.arange(size[0]) + slow(index, 0.001)

    def of_a_row(self, row):
        return torch.arange(8.0) + slow(row["index"], 0.001)

    def writing(self, sample):
        return slow(sample.add_(1) if sample[0] == 40 else sample, 0.001).clone()

    def viewing(self, sample):
        return slow(sample[2:] if sample[0] == 40 else sample.clone(), 0.001)

    def by_chance(self, index):
        return torch.arange(8.0) + slow(index, 0.001) * (self.chance > 0.03)


CALLERS = {
    "as Read.static returns it": lambda self, index: self.static(index, (8.0, "rows")),
    "as Read.of_a_row returns it": lambda self, index: self.of_a_row({"index": index}),
    "as Read.scale returns it": lambda self, index: self.scale(torch.ones(8) * index),
    "as Read.scale.at returns it": lambda self, index: self.scale.at(index),
    "as load_row returns it": lambda self, index: load_and_shake({"index": index}),
    "as fast_kit.decode returns it": lambda self, index: fast_kit.decode(index),
}


def reading_by(read):
    class Read(Calling):
        def __init__(self):
            super().__init__()
            self.read, self.scale = read, Slowly(2)

        def __getitem__(self, index):
            return self.read(self, index), random.random()

    return Read


@WORKERS
@pytest.mark.parametrize("cut", CALLERS)
def test_any_function_of_data_that_a_random_read_calls(cut, num_workers):
    reads = as_stock(reading_by(CALLERS[cut]), num_workers=num_workers)
    assert reads.found.cut == cut and reads.hit_share > 0.5


def test_such_a_function_follows_the_object_that_it_belongs_to():
    def between(epoch, dataset):
        dataset.scale.factor = 2 + epoch // 2

    reads = as_stock(reading_by(CALLERS["as Read.scale.at returns it"]), between, count=4)
    assert reads.found.helper and reads.hit_share > 0.3


@pytest.mark.parametrize("helper", ["writing", "viewing"])
def test_a_function_that_writes_to_its_argument_or_views_it_always_runs(helper):
    def read(self, index):
        sample = torch.ones(8) * index
        return getattr(self, helper)(sample).add_(1).sum() + sample

    reads = as_stock(reading_by(read), shuffle=False)
    assert reads.found.cut == f"as Read.{helper} returns it" and reads.store.is_refused(40)


def test_a_function_that_uses_what_the_read_has_drawn_for_it_always_runs():
    class Drawing(Calling):
        def __getitem__(self, index):
            self.chance = 0.5 * (random.random() > 0.5 or index < 40)
            return self.by_chance(index)

    class Restoring(Calling):
        level = [1]  # noqa: RUF012

        def load(self, index):
            return torch.ones(8) * slow(index, 0.001) * self.level[0]

        def __getitem__(self, index):
            self.level[0] = 2 if random.random() < 0.7 and index > 40 else 1
            sample, self.level[0] = self.load(index), 1
            return sample

    as_stock(Drawing, shuffle=False)
    as_stock(Restoring, shuffle=False)


MISSING = torch.zeros(8)


@pytest.mark.parametrize("table", [np.ones, torch.ones, lambda shape: np.ones(shape).tolist()])
def test_a_result_that_is_not_new_stays_the_datasets_own(table):
    class Sharing(Data):
        def __init__(self):
            super().__init__()
            self.boxes = table((48, 4))

        def load(self, index):
            sample = torch.ones(8) * slow(index, 0.001)
            return MISSING if index == 30 else sample, self.boxes[index] if index == 40 else [0] * 4

        def __getitem__(self, index):
            sample, box = self.load(index)
            if index == 40 and random.random() < 0.7:
                box[0] += 1
            return sample + random.random(), float(box[0]), sample is MISSING

    reads = as_stock(Sharing, shuffle=False, count=5)
    assert reads.found.cut == "as Sharing.load returns it"


@pytest.mark.parametrize("seed", range(20))
def test_floats_come_back_with_their_gaps(seed):
    draw = random.Random(seed)
    whole = np.random.default_rng(seed).random((30, 40, 50), "f4")
    whole = whole.transpose(draw.sample(range(3), 3))
    for steps, make in (((1, 2, -1), np.asarray), ((1, 2), torch.from_numpy)):
        view = whole[tuple(slice(draw.choice([None, 3]), None, draw.choice(steps)) for _ in "xyz")]
        view = make(view[draw.choice([..., 2, (..., 2)])])
        back = codec.decode(b"".join(codec.encode(view)))
        assert np.array_equal(back, view) and back.sum() == view.sum()
        assert np.array_equal(back.mean(-1), view.mean(-1))
        assert np.asarray(back).flags.forc == np.asarray(view).flags.forc


@WORKERS
def test_rare_randomness_is_read_afresh_and_the_rest_is_cached(num_workers):
    def read(index):
        return decode(index) + (random.random() if index == 40 else 0)

    reads = as_stock(lambda: Data(read=read), shuffle=False, num_workers=num_workers)
    assert reads.store.is_refused(40) and reads.hit_share > 0.6


def cropped(sample):
    return sample + random.random() if sample[0] == 40 else sample


class Keeps(Data):
    def __init__(self):
        super().__init__()
        self.kept = {}

    def __getitem__(self, index):
        if index not in self.kept:
            self.kept[index] = cropped(torch.ones(8) * index)
        return decode(index) + self.kept[index]


class KeepsInAList(Data):
    def __init__(self):
        super().__init__(noise)
        self.kept = [None] * len(self)

    def __getitem__(self, index):
        if index == 40 and self.kept[index] is None:
            self.kept[index] = self.transform(torch.zeros(8))
        return decode(index) + (self.kept[index] if index == 40 else 0)


class KeepsInAnLruCache(Data):
    @functools.lru_cache(None)  # noqa: B019
    def load(self, index):
        return cropped(torch.ones(8) * index)

    def __getitem__(self, index):
        return decode(index) + self.load(index)


class KeepsAnAttribute(Data):
    offset = 0.0

    def __getitem__(self, index):
        if index == 40 and not self.offset:
            self.offset = random.random()
        return decode(index) + self.offset


@pytest.mark.parametrize("knobs", [ALL, {"sample_cache": True}])
@pytest.mark.parametrize("make", [Keeps, KeepsInAList, KeepsInAnLruCache, KeepsAnAttribute])
def test_a_rare_draw_that_the_dataset_keeps_is_drawn_in_its_turn(make, knobs):
    as_stock(make, knobs=knobs, shuffle=False)


def test_a_cache_beside_the_random_steps_leaves_the_cut():
    class Spelling(Data):
        def spell(self, index):
            return self.words.setdefault(index, np.full(2, index)).copy()

        def __getitem__(self, index):
            return self.transform(decode(index)), self.spell(index)

    def make():
        (data := Spelling(noise)).words = {}
        return data

    assert as_stock(make).found.cut == "as it is before noise"


@pytest.mark.parametrize("every", [1, 47])
@pytest.mark.parametrize(
    "unseeded",
    [
        lambda: np.random.default_rng().random(),
        lambda: random.Random().random(),
        lambda: random.SystemRandom().random(),
    ],
)
def test_randomness_with_no_seed_is_never_frozen(unseeded, every):
    def add(sample):
        return sample + (unseeded() if (sample[0] + 1) % every == 0 else 0)

    loader = fast(DataLoader(Data(add), 48))
    values = {next(iter(loader))[0][46, 1].item() for _ in range(3)}
    assert len(values) == 3 and reads_of(loader).hit_share > 0.5


def test_randomness_from_the_clock_is_not_cached():
    def read(index):
        return decode(index).double() + (time.time() if index == 40 else 0)

    loader = fast(DataLoader(Data(read=read), 8))
    first, second = (list(loader)[5][0][0] for _ in range(2))
    assert reads_of(loader).found.cut == "as decode returns it" and not first.equal(second)


def set_factor(dataset, value):
    dataset.transform.transforms[0].factor = value


CHANGES = {
    "a size": set_factor,
    "a stage": lambda dataset, value: dataset.transform.transforms.insert(0, Scale(value)),
    "the pipeline": lambda dataset, value: setattr(dataset, "transform", Compose(Scale(value))),
    "all labels": lambda dataset, value: setattr(dataset, "labels", [value] * len(dataset)),
    "one label": lambda dataset, value: dataset.labels.__setitem__(-3, value),
}


@WORKERS
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_between_epochs_reaches_the_batches(change, num_workers, caplog):
    reads = as_stock(
        lambda: Data(Scale(2), noise),
        between=lambda epoch, dataset: epoch == 2 and change(dataset, 7),
        count=4,
        num_workers=num_workers,
    )
    assert "the sample cache starts anew: dataset." in caplog.text and reads.hit_share == HALF


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_in_mid_epoch_reaches_the_next_batch(change):
    def during(epoch, number, dataset):
        if (epoch, number) == (1, 2):
            change(dataset, 7)

    as_stock(lambda: Data(Scale(2), noise), during=during, shuffle=False)


@pytest.mark.parametrize("table", [list, np.array, lambda rows: [[row] for row in rows]])
def test_one_row_of_a_long_table_changes(table):
    def make():
        dataset = Data(length=5000)
        dataset.labels = table(dataset.labels)
        return dataset

    def during(epoch, number, dataset):
        if (epoch, number) == (1, 0):
            row = dataset.labels[2030]
            (row if type(row) is list else dataset.labels)[0 if type(row) is list else 2030] = -1

    as_stock(make, during=during, shuffle=False, sampler=range(2000, 2048))


def test_a_dataset_that_changes_every_epoch_loses_its_cache(caplog):
    reads = as_stock(lambda: Data(Scale(2)), lambda epoch, data: set_factor(data, epoch), count=4)
    assert reads.store is None and "the sample cache is off" in caplog.text


@pytest.mark.parametrize("persistent_workers", [False, True])
def test_an_epoch_in_shared_memory(persistent_workers):
    class Shared(Data):
        def __init__(self):
            super().__init__()
            self.epoch = multiprocessing.RawValue("i", 0)

        def __getitem__(self, index):
            return decode(index) * self.epoch.value

    def advance(epoch, dataset):
        dataset.epoch.value = epoch

    as_stock(Shared, advance, num_workers=2, persistent_workers=persistent_workers)


@WORKERS
def test_files_that_are_rewritten(tmp_path, num_workers):
    file = tmp_path / "level"

    def make():
        return Data(read=lambda index: decode(index) * int(file.read_text()))

    def rewrite(epoch, dataset):
        if epoch % 2 == 0:
            file.write_text(str(epoch))
            time.sleep(0.05)

    assert as_stock(make, rewrite, count=4, num_workers=num_workers).hit_share == HALF


def test_workers_that_are_told_apart():
    def start(worker):
        set_factor(get_worker_info().dataset, worker + 5)

    reads = as_stock(lambda: Data(Scale(2)), num_workers=2, worker_init_fn=start)
    assert "worker_init_fn" in reads.why_off


def test_reads_with_side_effects_all_run(capsys):
    class Counting(Data):
        count = 0

        def __getitem__(self, index):
            self.count += 1
            return decode(index), self.count

    assert as_stock(Counting, knobs=ALL).why_off == "reads write to dataset.count"
    as_stock(lambda: Data(read=lambda index: print(index) or decode(index)))
    assert len(capsys.readouterr().out.split()) == 2 * 3 * 48


def test_errors_come_where_they_would():
    def refuse(sample):
        if noise(sample)[0] // 1 == 30:
            raise OSError("damaged")
        return sample

    class Catching(Data):
        def __getitem__(self, index):
            try:
                return super().__getitem__(index)
            except OSError:
                return self[index + 1]

    as_stock(lambda: Catching(refuse), knobs=ALL, shuffle=False)
    with pytest.raises(OSError, match="damaged"):
        list(fast(DataLoader(Data(refuse), 8), **ALL))


def test_a_look_for_a_missing_key_is_no_error():
    class Asking(Data):
        def __getitem__(self, index):
            try:
                return {}[index]
            except KeyError:
                return super().__getitem__(index)

    assert as_stock(Asking, knobs=ALL).hit_share > 0.5


def test_threads_overlap_the_reads_of_a_batch():
    assert as_stock(lambda: Data(noise), knobs={"read_threads": 4}).found.threads
    loader = fast(DataLoader(Data(noise), 8), read_threads=4)
    list(loader)
    assert any(thread.name.startswith("autotune-read") for thread in threading.enumerate())


def test_reads_that_share_a_cursor_or_a_file_get_no_threads(tmp_path):
    class Cursor(Data):
        def __getitem__(self, index):
            self.position = index
            return decode(0) + self.position

    class Seeking(Data):
        def __getitem__(self, index):
            self.file.seek(index)
            return decode(0) + self.file.read(1)[0]

    assert "dataset.position" in as_stock(Cursor, knobs=ALL).found.why_no_threads
    (tmp_path / "data").write_bytes(bytes(range(48)))
    with open(tmp_path / "data", "rb") as Seeking.file:
        assert "Seeking.file" in as_stock(Seeking, knobs=ALL).found.why_no_threads


TABLE = torch.rand(64, 5, generator=torch.Generator().manual_seed(0))


@WORKERS
@pytest.mark.parametrize(
    ("make", "can_batch"),
    [
        (lambda: Subset(TensorDataset(TABLE, torch.arange(64)), range(3, 60)), True),
        (lambda: Rows(64, lambda i: {"x": TABLE[i, :4].double(), "y": TABLE[i, -1]}), True),
        (lambda: Rows(64, lambda i: TABLE[i] / TABLE[i].max()), False),
        (lambda: Rows(64, lambda i: TABLE[i] if random.random() < 2 else None), False),
        (lambda: Rows(64, lambda i: TABLE[0 if i == 50 else i]), False),
    ],
)
def test_rows_in_memory_are_indexed_once_a_batch(make, can_batch, num_workers):
    reads = as_stock(make, knobs={"batched_reads": True}, num_workers=num_workers)
    assert reads.found.can_batch == can_batch


class Note:
    def __init__(self, value):
        self.value = value


DEEP = {
    "a nested record": (
        lambda: [{"a": [0]} for _ in range(50)],
        lambda t: t[7]["a"].insert(0, 1),
        lambda t: t[7]["a"][0],
    ),
    "an object": (
        lambda: {str(i): Note(0) for i in range(50)},
        lambda t: setattr(t["7"], "value", 1),
        lambda t: t["7"].value,
    ),
    "an array in a list": (
        lambda: [np.zeros((64, 64)) for _ in range(50)],
        lambda t: t[7].put(77, 1),
        lambda t: t[7].sum(),
    ),
    "a tensor's data": (
        lambda: torch.zeros(60, 100),
        lambda t: t.numpy().put(4050, 1),
        lambda t: t.sum(),
    ),
    "a set": (
        lambda: set(range(50)),
        lambda t: t.symmetric_difference_update({7, 99}),
        lambda t: 7 in t,
    ),
    "a library's table": (
        lambda: array.array("i", range(50)),
        lambda t: t.__setitem__(7, 1),
        lambda t: t[7],
    ),
}


@pytest.mark.parametrize(("make", "change", "look"), DEEP.values(), ids=DEEP)
def test_a_change_deep_in_a_table_that_one_sample_shows(make, change, look):
    class Looking(Data):
        def __init__(self):
            super().__init__()
            self.table = make()

        def __getitem__(self, index):
            return decode(index) + (float(look(self.table)) if index == 40 else 0)

    reads = as_stock(Looking, lambda e, data: e == 2 and change(data.table), count=4, shuffle=False)
    assert reads.hit_share == HALF


@pytest.mark.parametrize("knobs", [{"sample_cache": True}, {"read_threads": 4}])
def test_a_read_that_pads_to_its_batch(knobs):
    class Padding(Data):
        def __getitems__(self, indices):
            longest = max(4 if index == 40 else 8 for index in indices)
            return [decode(index)[:longest] for index in indices]

    as_stock(Padding, knobs=knobs, shuffle=False)


def test_a_read_that_goes_on_with_functions_and_has_tensors_for_indices():
    class Converting(Data):
        def __getitem__(self, index):
            rows = np.transpose(self.transform(decode(int(index))).numpy())
            return 2 * torch.flip(torch.tensor(rows, dtype=torch.float64), [0]) - 1

    reads = as_stock(lambda: Converting(noise), shuffle=False, sampler=torch.arange(48))
    assert reads.found.cut == "as it is before noise" and reads.hit_share > 0.6


def test_a_dataset_that_grows_is_cached_anew():
    def grow(epoch, dataset):
        dataset.length = 48 if epoch else 16

    assert as_stock(lambda: Rows(16, decode), grow).hit_share == HALF


class Bumping:
    """One read changes what all others return."""

    def __init__(self):
        self.level, self.rare = 0, 33

    def __len__(self):
        return 40

    def __getitem__(self, index):
        time.sleep(0.001)
        if index == self.rare:
            self.level += 1
        return index + 100 * self.level


@pytest.mark.parametrize("room", [None, 3000], ids=["all fits", "some fits"])
@pytest.mark.parametrize("batch", [[33, 1, 2], [1, 33, 2], [1, 30, 33, 31, 2], [1, 2, 33]])
def test_hits_after_a_read_that_writes_are_read_again(batch, room):
    def train(wrap):
        order = [list(range(start, start + 4)) for start in range(0, 28, 4)] + [batch, [3, 4]]
        loader = wrap(DataLoader(Bumping(), batch_sampler=order))
        return [values.tolist() for _ in range(2) for values in loader]

    config = LoaderConfig(sample_cache=True, sample_cache_bytes=room)
    assert train(config.apply) == train(lambda loader: loader)


class RareFlip:
    was_applied = False

    def __call__(self, image, boxes):
        self.was_applied = random.random() < 0.02
        if self.was_applied:
            boxes.neg_()
        return image + torch.rand(())


class Boxes(Data):
    def __init__(self, end):
        self.transform, self.end, self.labels = RareFlip(), end, range(96)

    def __getitem__(self, index):
        boxes = torch.ones(4)
        return self.end(self, index, self.transform(decode(index), boxes), boxes)


def shifted_in_place(data, index, image, boxes):
    if index == 70:
        image -= torch.ones(8, dtype=torch.float64)
    return [image]


@pytest.mark.parametrize(
    "end",
    [
        lambda data, index, image, boxes: (image, boxes.clone()),
        lambda data, index, image, boxes: (image, data.transform.was_applied),
        shifted_in_place,
    ],
    ids=["an argument", "a note", "in place"],
)
def test_what_a_read_does_after_its_transform(end):
    as_stock(lambda: Boxes(end), shuffle=False)


class SetsItsTransform(Data):
    def __getitem__(self, index):
        self.transform.transforms[-1].factor = 2 if index < 44 else 3
        return super().__getitem__(index)


class NotesARate(Data):
    def load(self, index):
        self.rate = 2 if index < 44 else 3
        return decode(index)

    def __getitem__(self, index):
        return self.load(index) * self.rate + random.random()


@pytest.mark.parametrize(
    ("make", "cut"),
    [
        (lambda: SetsItsTransform(noise, Scale(2)), "as SetsItsTransform.read returns it"),
        (NotesARate, "as decode returns it"),
    ],
)
def test_a_hit_never_skips_setting_what_the_rest_uses(make, cut):
    assert as_stock(make, shuffle=False).found.cut == cut


class NotesEachRate(Data):
    def __init__(self):
        super().__init__()
        self.rates = {}

    def load(self, index):
        self.rates[index] = {"rate": 2 + index % 3}
        return decode(index)

    def __getitem__(self, index):
        return self.load(index) * self.rates.get(index, {"rate": 1})["rate"] + random.random()


class SharesItsNotes(Data):
    def __init__(self):
        self.notes = notes = {}
        super().__init__(lambda sample: noise(sample) * notes["doubled"])

    def __getitem__(self, index):
        self.notes["doubled"] = index > 44
        return super().__getitem__(index)


@pytest.mark.parametrize("make", [NotesEachRate, SharesItsNotes])
@WORKERS
def test_nor_does_it_skip_filling_a_dict_for_the_rest(make, num_workers):
    as_stock(make, shuffle=False, num_workers=num_workers)


class SetsByName(Data):
    def __getitem__(self, index):
        setattr(self.transform.transforms[-1], "factor", 2 if index < 44 else 3)  # noqa: B010
        return super().__getitem__(index)


class NotesAnItem(Data):
    def __init__(self):
        super().__init__()
        self.notes = {}

    def load(self, index):
        self.notes["rate"] = 2 if index < 44 else 3
        return decode(index)

    def __getitem__(self, index):
        return self.load(index) * self.notes["rate"] + random.random()


class SetsRarely(Data):
    def __getitem__(self, index):
        if index == 44:
            vars(self.transform.transforms[-1]).update(factor=3)
        return super().__getitem__(index)


@pytest.mark.parametrize(
    "make", [lambda: SetsByName(noise, Scale(2)), NotesAnItem, lambda: SetsRarely(noise, Scale(2))]
)
def test_nor_does_it_where_no_name_shows_the_store(make):
    as_stock(make, shuffle=False)


class LooksAgain(Data):
    def __getitem__(self, index):
        sample = self.read(index)
        return self.transform(sample), sample == 0


class WritesAfterwards(Data):
    def __getitem__(self, index):
        result = self.transform(sample := self.read(index))
        sample *= index < 40
        return result


def erase_the_last(sample):
    return (sample.zero_() if sample[0] > 40 else sample) + torch.rand(())


@pytest.mark.parametrize("kind", [LooksAgain, WritesAfterwards])
def test_a_rare_write_in_place_keeps_its_turn(kind):
    assert as_stock(lambda: kind(erase_the_last), shuffle=False).found.depth == 0


class LooksAgainRarely(Data):
    def __getitem__(self, index):
        sample = self.read(index)
        start = sample[:2]
        result = self.transform(sample)
        return result, start.sum() if index > 44 else torch.zeros((), dtype=start.dtype)


@pytest.mark.parametrize(("kind", "is_cut"), [(LooksAgainRarely, False), (Data, True)])
def test_what_a_transform_always_writes_to_is_not_looked_at_again(kind, is_cut):
    reads = as_stock(lambda: kind(lambda sample: sample.add_(torch.rand(()))), shuffle=False)
    assert reads.found.is_in_place == is_cut and reads.hit_share > 0.4


def test_a_collate_fn_gets_the_datasets_own_lists():
    class Tokens(Data):
        def __init__(self):
            self.labels = [[1] * (1 + index % 11) for index in range(48)]

        def __getitem__(self, index):
            return decode(index), self.labels[index]

    def pad(samples):
        for _, ids in samples:
            ids += [0] * (max(len(other) for _, other in samples) - len(ids))
        return torch.tensor([ids for _, ids in samples])

    assert "Return copies" in as_stock(Tokens, collate_fn=pad).found.why_no_cache
