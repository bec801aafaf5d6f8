"""Training programs, built from parts by a seed."""

import array
import itertools
import multiprocessing
import os
import random
import secrets
import sqlite3
import threading
import time
from collections import deque
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas
import torch
from torch.utils import data

LENGTH, BATCH = 160, 4
SETTINGS = {"value": 0}


class InAttribute:
    def __init__(self):
        self.value = 0

    def get(self, index):
        return self.value

    def add(self, index):
        self.value += 1


class InSlot:
    __slots__ = ("value",)
    __init__, get, add = InAttribute.__init__, InAttribute.get, InAttribute.add


class AddedLater:
    def get(self, index):
        return getattr(self, "value", 0)

    def add(self, index):
        self.value = self.get(index) + 1


class InClass:
    def __init__(self):
        InClass.value = 0

    def get(self, index):
        return InClass.value

    def add(self, index):
        InClass.value += 1


class InGlobal:
    def __init__(self):
        SETTINGS["value"] = 0

    def get(self, index):
        return SETTINGS["value"]

    def add(self, index):
        SETTINGS["value"] += 1


class InClosure:
    def __init__(self):
        value = 0

        def add(index):
            nonlocal value
            value += 1

        self.get, self.add = lambda index: value, add


class Nested:
    def __init__(self):
        self.options = {"stages": [SimpleNamespace(value=0)]}

    def get(self, index):
        return self.options["stages"][0].value

    def add(self, index):
        self.options["stages"][0].value += 1


class InRows:
    def __init__(self):
        self.rows = [0] * LENGTH

    def get(self, index):
        return int(self.rows[index])

    def add(self, index):
        self.rows[index] += 1


class InArray(InRows):
    def __init__(self):
        self.rows = np.zeros((LENGTH, 8))

    def get(self, index):
        return int(self.rows[index, 5])


class InTensor(InRows):
    def __init__(self):
        self.rows = torch.zeros(LENGTH)


class InBuffer(InRows):
    def __init__(self):
        self.rows = deque(range(LENGTH), maxlen=LENGTH)

    def add(self, index):
        self.rows.append(self.rows[-1] + 1)


class InSharedMemory:
    def __init__(self):
        self.shared = multiprocessing.get_context("fork").Value("i", 0)

    def get(self, index):
        return self.shared.value

    def add(self, index):
        self.shared.value += 1


class InLargeArray(InRows):
    """Too large to digest for each batch, and not indexed by the sample's position."""

    def __init__(self):
        self.rows = np.zeros((3 * LENGTH, 2000))

    def get(self, index):
        return int(self.rows[3 * index].sum())

    def add(self, index):
        self.rows[3 * index][1777] += 1


class InAnnotations:
    def __init__(self):
        self.notes = {f"{i}.jpg": [{"box": [0, 0]}] for i in range(4 * LENGTH)}

    def get(self, index):
        return self.notes[f"{index}.jpg"][0]["box"][1]

    def add(self, index):
        self.notes[f"{index}.jpg"][0]["box"][1] += 1


class InFrame:
    def __init__(self):
        self.frame = pandas.DataFrame({"name": "a", "label": [0] * LENGTH})

    def get(self, index):
        return int(self.frame.at[index, "label"])

    def add(self, index):
        self.frame.at[index, "label"] += 1


class InC(InRows):
    def __init__(self):
        self.rows = array.array("i", [0] * LENGTH)


class InThread:
    def __init__(self):
        self.own = threading.local()

    def get(self, index):
        return getattr(self.own, "value", 0)

    def add(self, index):
        self.own.value = self.get(index) + 1


class InFiles:
    """A label is 0 for as long as its file is missing."""

    def __init__(self):
        self.folder = f"labels-{secrets.token_hex(4)}"
        os.mkdir(self.folder)
        for index in range(0, LENGTH, 2):
            Path(self.folder, str(index)).write_text("0")

    def get(self, index):
        file = Path(self.folder, str(index))
        return int(file.read_text()) if file.exists() else 0

    def add(self, index):
        Path(self.folder, str(index)).write_text(str(self.get(index) + 1))


class InDatabase:
    def __init__(self):
        self.file = f"labels-{secrets.token_hex(4)}.db"
        self.ask("create table labels (sample)")

    def ask(self, *query):
        with closing(sqlite3.connect(self.file)) as database, database:
            database.execute("pragma synchronous = off")
            return database.execute(*query).fetchone()

    def get(self, index):
        return self.ask("select count(*) from labels where sample = ?", [index])[0]

    def add(self, index):
        self.ask("insert into labels values (?)", [index])


HOMES = [InAttribute, InSlot, AddedLater, InClass, InGlobal, InClosure, Nested]
HOMES += [InRows, InArray, InTensor, InBuffer, InSharedMemory]
HOMES += [InLargeArray, InAnnotations, InFrame, InC, InThread, InFiles, InFiles, InDatabase]
WRITERS = ["nobody", "between epochs", "loop, once", "loop, always", "reads", "one read", "collate"]
SAMPLERS = ["in order", "shuffled", "own generator", "one list", "drawn late", "steered", "counted"]


class Samples(data.Dataset):
    def __init__(self, home, writer, seconds):
        self.home, self.writer, self.seconds = home, writer, seconds

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        time.sleep(self.seconds)
        if self.writer == "reads" or (self.writer == "one read" and index == 101):
            self.home.add(index)
        return index, self.home.get(index)

    def collate(self, samples):
        if self.writer == "collate":
            self.home.add(samples[0][0])
        return samples


class Batches:
    def __init__(self, kind):
        self.kind, self.shift, self.count = kind, 0, 0

    def __len__(self):
        return LENGTH // BATCH

    def __iter__(self):
        batch = []
        for first in range(0, LENGTH, BATCH):
            shift = int(torch.randint(LENGTH, ())) if self.kind == "drawn late" else self.shift
            batch[:] = [(first + shift + step) % LENGTH for step in range(BATCH)]
            self.count += 1
            yield batch if self.kind == "one list" else list(batch)


@dataclass(frozen=True)
class Program:
    home: type
    writer: str
    sampler: str
    wrapper: str
    ending: str
    when: int
    workers: int
    persistent: bool
    start_method: str | None
    dropout: bool

    @classmethod
    def from_seed(cls, seed):
        draw = random.Random(seed)
        home, writer, sampler = map(draw.choice, (HOMES, WRITERS, SAMPLERS))
        # With these, the untuned program itself depends on timing or on its number of workers.
        depends = home is InSharedMemory or sampler == "one list" or writer in WRITERS[4:]
        depends |= home in (InFiles, InDatabase) and writer in WRITERS[2:]
        workers = 0 if depends else draw.choice([0, 0, 1])
        return cls(
            *(home, writer, sampler),
            wrapper=draw.choice(["none", "subset", "concatenation"]),
            ending=draw.choice(["whole", "break", "near the end", "error"]),
            when=draw.randrange(1, 36),
            workers=workers,
            persistent=bool(workers) and draw.random() < 0.4,
            start_method=draw.choice(
                ["fork"] if workers else [None, "fork", "spawn", "forkserver"]
            ),
            dropout=draw.random() < 0.5,
        )

    @property
    def is_harmless(self):
        is_fixed = self.sampler != "steered" and not (self.sampler == "drawn late" and self.dropout)
        return self.writer in WRITERS[:2] and is_fixed and self.home is not InSharedMemory

    def _loader(self, samples):
        dataset = {
            "none": samples,
            "subset": data.Subset(samples, range(LENGTH)[::-1]),
            "concatenation": data.ConcatDataset(
                [data.Subset(samples, part) for part in (range(60), range(60, LENGTH))]
            ),
        }[self.wrapper]
        options = {"batch_sampler": Batches(self.sampler)}
        if self.sampler in SAMPLERS[:3]:
            generator = torch.Generator().manual_seed(3) if self.sampler == SAMPLERS[2] else None
            options = {"batch_size": BATCH, "shuffle": self.sampler != "in order"}
            options["generator"] = generator
        return data.DataLoader(
            dataset,
            num_workers=self.workers,
            persistent_workers=self.persistent,
            collate_fn=samples.collate,
            **options,
        )

    def run(self, wrap=lambda loader: loader, seconds=0.0):
        """Returns what it prints."""
        multiprocessing.set_start_method(self.start_method, force=True)
        torch.manual_seed(0)
        home, printed = self.home(), []
        loader = wrap(self._loader(Samples(home, self.writer, seconds)))
        sampler = loader.batch_sampler
        for epoch in range(3):
            if self.writer == "between epochs" and (epoch != 1 or self.when % 2):
                home.add(4 * self.when + epoch)
            last = {"break": self.when, "near the end": 38}.get(self.ending) if epoch == 1 else None
            try:
                for number, samples in enumerate(itertools.islice(loader, last)):
                    printed.append((samples, torch.rand(()).item() if self.dropout else None))
                    self._step(number, epoch, home, sampler, printed)
                    time.sleep(seconds)
            except ZeroDivisionError:
                printed.append("caught")
            printed.append([home.get(index) for index in range(0, LENGTH, 7)])
        printed += [torch.rand(()).item(), multiprocessing.get_start_method(allow_none=True)]
        return printed

    def _step(self, number, epoch, home, sampler, printed):
        is_the_moment = (epoch, number) == (1, self.when - 1)
        if self.writer == "loop, always" or (self.writer == "loop, once" and is_the_moment):
            home.add((number * BATCH + 9) % LENGTH)
        if self.sampler == "steered" and is_the_moment:
            sampler.shift += 5
        if self.sampler == "counted":
            printed.append(sampler.count)
        if self.ending == "error" and is_the_moment:
            raise ZeroDivisionError
