"""Each way by which a read can reach a value shows a change of it."""

import ctypes
import multiprocessing
import sys
import threading
import warnings
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch

from autotune.state.snapshot import Snapshot
from autotune.state.values import is_shared
from autotune.state.walk import ReadWalk

START = """
import collections, enum, functools, numpy as np, operator, os, threading, torch
from torch.utils.data import DataLoader
SCALE, collate = 1, None
class Base:
    level = 1
    def __getitem__(self, index): return self.read()
"""
# What makes `data`, and what changes its reads.
WAYS = {
    "a constructor": (
        "class Crop:\n def __init__(self): self.size = SCALE\n"
        "class Data(Base):\n def read(self): return Crop().size",
        "SCALE = 2",
    ),
    "a class method that constructs": (
        "class Crop:\n def __init__(self): self.size = SCALE\n"
        " make = classmethod(lambda cls: cls())\n"
        "class Data(Base):\n def read(self): return Crop.make().size",
        "SCALE = 2",
    ),
    "a class in a table": (
        "class Crop:\n def __init__(self): self.size = SCALE\nKINDS = {'a': Crop}\n"
        "class Data(Base):\n def read(self): return KINDS['a']().size",
        "SCALE = 2",
    ),
    "an operator": (
        "class Plan:\n step = 1\n def __float__(self): return 1.0 * self.step\n"
        "class Data(Base):\n plan = Plan()\n def read(self): return float(self.plan)",
        "Data.plan.step = 2",
    ),
    "a subclass's new attribute": (
        "class Data(Base):\n def read(self): return self.level",
        "Data.level = 2",
    ),
    "an import": (
        "class Data(Base):\n def read(self):\n  import job.config\n  return job.config.size",
        "config.size = 2",
    ),
    "a relative import": (
        "class Data(Base):\n def read(self):\n  from .config import size\n  return size",
        "config.size = 2",
    ),
    "a patched method": ("class Data(Base):\n def read(self): return 1", "Data.read = lambda _: 2"),
    "reloaded code": (
        "class Data(Base):\n def read(self): return 1",
        "Data.read.__code__ = (lambda _: 2).__code__",
    ),
    "another class": (
        "class Data(Base):\n def read(self): return 1",
        "data.__class__ = type('Other', (Base,), {'read': lambda _: 2})",
    ),
    "a computed name": (
        "class Data(Base):\n mode = 'a'\n def read(self): return getattr(self, 'x' + self.mode)()\n"
        " def xa(self): return SCALE",
        "SCALE = 2",
    ),
    "a template": (
        "class Data(Base):\n def read(self): return '{0.level}'.format(self)",
        "Base.level = 2",
    ),
    "a stored template": (
        "class Data(Base):\n form = '{0.level}'\n def read(self): return self.form.format(self)",
        "Base.level = 2",
    ),
    "globals()": ("class Data(Base):\n def read(self): return globals()['SCALE']", "SCALE = 2"),
    "a global that was not there": (
        "class Data(Base):\n def read(self):\n  try: return LATE\n  except NameError: return 1",
        "LATE = 2",
    ),
    "a method that calls its object": (
        "class Model:\n def __call__(self): return SCALE\n def use(self): return self()\n"
        "class Data(Base):\n read = Model().use",
        "SCALE = 2",
    ),
    "an object that was met through its method": (
        "class Model:\n def __call__(self): return SCALE\n def use(self): return 0\n"
        "model = Model()\nuse, far = model.use, [[[model]]]\n"
        "class Data(Base):\n def read(self): return use() + far[0][0][0]()",
        "SCALE = 2",
    ),
    "another loader": (
        "class Data(Base):\n other = DataLoader([1])\n"
        " def read(self): return self.other.dataset[0]",
        "Data.other.dataset[0] = 2",
    ),
    "code in records": (
        "class Data(Base):\n rows = [{'f': lambda: SCALE} for _ in range(99)]\n"
        " def read(self): return self.rows[1]['f']()",
        "SCALE = 2",
    ),
    "closures in records": (
        "def row(cell): return {'f': lambda: cell[0]}\ncells = [[1] for _ in range(99)]\n"
        "class Data(Base):\n rows = list(map(row, cells))\n"
        " def read(self): return [row['f']() for row in self.rows]",
        "cells[1][0] = 2",
    ),
    "an event": (
        "class Data(Base):\n hard = threading.Event()\n def read(self): return self.hard.is_set()",
        "Data.hard.set()",
    ),
    "an array over bytes": (
        "class Data(Base):\n rows = np.frombuffer(bytearray(8))\n"
        " def read(self): return self.rows.sum()",
        "Data.rows.fill(2)",
    ),
    **{
        f"a module, as in {use}": (
            f"NAME = 'si' + 'ze'\nclass Data(Base):\n held = config\n def read(self): return {use}",
            "config.size = 2",
        )
        for use in (
            "config.size",
            "getattr(config, NAME)",
            "config.__dict__[NAME]",
            "vars(self.held)[NAME]",
            "(lambda module: getattr(module, NAME))(config)",
        )
    },
    "records in an array": (
        "class Record:\n def load(self): return SCALE\n"
        "class Data(Base):\n rows = np.array([Record() for _ in range(99)])\n"
        " def read(self): return self.rows[0].load()",
        "SCALE = 2",
    ),
    "a template in the data": (
        "class Round:\n number = 1\nclass Data(Base):\n now, path = Round(), 'a{0.number}'\n"
        " def read(self): return self.path.format(self.now)",
        "Round.number = 2",
    ),
    "eval": ("class Data(Base):\n def read(self): return eval('SCALE + 1')", "SCALE = 2"),
    "sys.modules": (
        "import sys\nclass Data(Base):\n def read(self): return sys.modules[__name__].SCALE",
        "SCALE = 2",
    ),
    "new memory for a shared tensor": (
        "class Data(Base):\n rows = torch.ones(2).share_memory_()\n"
        " def read(self): return int(self.rows.sum())",
        "Data.rows.data = torch.zeros(2)",
    ),
    **{
        f"{what} in an lru_cache of size {size}": (
            f"@functools.lru_cache({size})\ndef held(key): return {result}\n"
            f"held(1), held((2, Base))\nclass Data(Base):\n def read(self): return {use}",
            change,
        )
        for size in (None, 8)
        for what, result, use, change in (
            ("an object", "Base()", "held(1).level", "held(1).level = 2"),
            ("an array", "np.ones(999)", "held(1)[7]", "held(1)[7] = 2"),
            (
                "a new result",
                "Base.__name__ * 2",
                "held(1)",
                "Base.__name__ = 'New'; held.cache_clear(); held(1), held(2)",
            ),
        )
    },
    **{
        f"a getter, as in {getter}": (
            "class Plan:\n step = 1\n def now(self): return self.step\nplan = Plan()\n"
            f"get = {getter}\nclass Data(Base):\n def read(self): return get(plan)",
            "plan.step = 2",
        )
        for getter in (
            "operator.attrgetter('step.real')",
            "operator.methodcaller('now')",
            "functools.partial(getattr, plan, 'step')",
        )
    },
    "a singleton": (
        "class Once(type):\n made = {}\n"
        " def __call__(cls): return Once.made.setdefault(cls, super().__call__())\n"
        "class Plan(Base, metaclass=Once): pass\nPlan()\n"
        "class Data(Base):\n def read(self): return Plan().level",
        "Plan().level = 2",
    ),
    **{
        f"an enum, as in {use}": (
            "class Mode(enum.Enum):\n HARD = [1]\n def __init__(self, _): self.size = 1\n"
            " def scale(self): return SCALE\nmode = Mode.HARD\n"
            f"class Data(Base):\n def read(self): return {use}",
            change,
        )
        for use, change in (
            ("Mode.HARD.size", "mode.size = 2"),
            ("mode.scale()", "SCALE = 2"),
            ("mode.value[0]", "mode.value[0] = 2"),
        )
    },
    **{
        f"the order of {length} keys": (
            f"order = collections.OrderedDict.fromkeys(range({length}))\n"
            "class Data(Base):\n def read(self): return next(iter(order))",
            "order.move_to_end(0)",
        )
        for length in (3, 500)
    },
    "a default factory": (
        "table = collections.defaultdict(lambda: SCALE)\n"
        "class Data(Base):\n def read(self): return table[0], table.clear()",
        "SCALE = 2",
    ),
    "a gradient": (
        "weight = torch.ones(1, requires_grad=True)\nweight.sum().backward()\n"
        "class Data(Base):\n def read(self): return float(weight.grad)",
        "weight.sum().backward()",
    ),
    "a variable in a path": (
        "class Data(Base):\n def read(self): return os.path.expandvars('$STAGE')",
        "os.environ['STAGE'] = 'late'",
    ),
}


@pytest.fixture
def program(monkeypatch):
    package, script, config = (ModuleType(name) for name in ("job", "job.main", "job.config"))
    for module in (package, script, config):
        module.__file__, module.__package__ = "/home/job.py", "job"
        monkeypatch.setitem(sys.modules, module.__name__, module)
    package.config = script.config = config
    config.size = 1
    monkeypatch.setenv("STAGE", "early")
    return vars(script)


def snapshot_of(data):
    return Snapshot(ReadWalk(SimpleNamespace(dataset=data, collate_fn=None), whole=True))


@pytest.mark.parametrize(("code", "change"), WAYS.values(), ids=WAYS)
def test_a_change_that_a_read_shows_is_seen(code, change, program):
    exec(f"{START}{code}\ndata = Data()", program)
    data = program["data"]
    snapshot, before = snapshot_of(data), data[0]
    assert not snapshot.changes()
    exec(change, program)
    assert data[0] != before and snapshot.changes()


@pytest.mark.parametrize(
    "read",
    [
        "getattr(self, 'level', None), getattr(self, 'more', [])",
        "super().__len__(), super(Data, self).__len__(), Data.level, isinstance(self, Data)",
        "'{}.jpg'.format(len(self))",
        "self.config.size",
    ],
)
def test_code_that_reads_cannot_run_is_left_out(read, program):
    code = (
        "import dataclasses\nBase.__len__ = lambda _: 1\n"
        "@dataclasses.dataclass\nclass Config:\n size: int = 1\n step: int = 0\n"
        "class Data(Base):\n def __init__(self): self.first, self.config = SCALE, Config()\n"
        " def __repr__(self): return str(SCALE)\n def report(self): return SCALE\n"
        f" def read(self): return {read}"
    )
    exec(f"{START}{code}\ndata = Data()", program)
    snapshot = snapshot_of(data := program["data"])
    program["SCALE"] = 2
    if "getattr" not in read:  # which may reach any data
        data.first = data.config.step = 2
    assert not snapshot.changes()


def test_a_computed_name_elsewhere_does_not_open_a_whole_module(program):
    code = "class Data(Base):\n def read(self): return getattr(self, self.name), config.size"
    program["config"].step = 0
    exec(f"{START}{code}\ndata = Data()", program)
    snapshot = snapshot_of(program["data"])
    program["config"].step = program["config"].size = 2
    assert snapshot.changes() == ["job.config.size"]


def test_odd_members_neither_run_nor_raise():
    class Record(dict):
        def __len__(self):
            raise AssertionError

    def closing_over(module):
        return lambda: module.pi

    rows = [Record(f=closing_over(np)) for _ in range(99)]
    assert not snapshot_of(rows).walk.unchecked
    (view := memoryview(bytearray(4))).release()
    assert list(snapshot_of([view]).walk.unchecked) == ["dataset[0]"]


def test_autocast_is_state():
    snapshot = snapshot_of([1])
    with torch.autocast("cpu"):
        assert snapshot.changes() == ["autocast on the CPU"]


@pytest.mark.skipif(not hasattr(np.random.Generator, "spawn"), reason="it came with NumPy 1.25")
def test_a_generators_children_are_state():
    snapshot = snapshot_of([generator := np.random.default_rng(0)])
    generator.spawn(1)
    assert snapshot.changes() == ["dataset[0].spawn()"]


@pytest.mark.parametrize("make", [threading.Event, multiprocessing.Event])
def test_an_event_is_state(make):
    snapshot = snapshot_of([event := make()])
    event.set()
    assert snapshot.changes() == ["dataset[0]"]


def test_which_memory_forks_share(tmp_path):
    np.save(path := tmp_path / "rows.npy", np.ones(4))
    raw = multiprocessing.RawArray("d", 4)
    assert all(map(is_shared, [raw, np.frombuffer(raw), np.load(path, mmap_mode="r+")]))
    own = [(ctypes.c_double * 4)(), memoryview(bytearray(4)), np.load(path, mmap_mode="c")]
    assert not any(map(is_shared, own))


def test_global_hooks_and_warnings_that_raise_are_state():
    snapshot = snapshot_of([1])
    with torch.nn.modules.module.register_module_forward_hook(print):
        assert snapshot.changes() == ["torch's global hooks"]
    snapshot.changes()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "an odd sample")
        assert snapshot.changes() == ["the warnings that raise"]


def test_an_installed_packages_generator_and_helper(program, monkeypatch):
    monkeypatch.setitem(sys.modules, "augs", library := ModuleType("augs"))
    library.__file__ = "/env/site-packages/augs.py"
    code = (
        "import random\nRNG, SCALE = random.Random(0), 1\ndef scale(): return SCALE\n"
        "class Drop:\n def __call__(self): return RNG.random()\n"
        "class Data:\n def __getitem__(self, index): return self.drop() * scale()"
    )
    exec(code, vars(library))
    (data := library.Data()).drop = library.Drop()
    snapshot, library.SCALE = snapshot_of(data), 2
    assert snapshot.walk.generators == [library.RNG] and "augs.SCALE" in snapshot.changes()


def test_modes_count_where_they_can_matter():
    with_weights, without = snapshot_of([torch.nn.Linear(1, 1)]), snapshot_of([1])
    with torch.no_grad():
        assert with_weights.changes() == ["the gradient mode"] and not without.changes()
    with np.errstate(divide="raise"):
        assert without.changes() == ["NumPy's handling of errors"]


def test_what_the_script_has_put_among_the_builtins(program, monkeypatch):
    monkeypatch.setattr("builtins.options", options := SimpleNamespace(size=1), raising=False)
    exec(f"{START}class Data(Base):\n def read(self): return options.size", program)
    snapshot, options.size = snapshot_of(program["Data"]()), 2
    assert snapshot.changes() == ["options.size"]


KIT = """
import random, types
cfg, calls = types.SimpleNamespace(data={"size": 1}, step=0), 0
skipped = []
def size():
    global calls
    calls += 1 + len(skipped)
    return cfg.data["size"] * config.SIZE
class Crop:
    margin = 1
    def __init__(self, args): self.args = args
    def __call__(self): return size() * self.margin * self.args.scale + config.RNG.random()
"""


@pytest.mark.parametrize(
    ("change", "path"),
    [
        ("cfg.data['size'] = 2", "kit.cfg.data.size"),
        ("config.SIZE = 2", "kit.config.SIZE"),
        ("skipped.append(1)", "kit.skipped"),
        ("Crop.margin = 2", "Crop.margin"),
        ("crop.args.scale = 2", "dataset[0].args.scale"),
        ("cfg.step = crop.args.epoch = 2; crop()", None),
    ],
)
def test_an_installed_packages_settings(change, path, monkeypatch):
    kit, config = ModuleType("kit"), ModuleType("kit.config")
    for module in (kit, config):
        module.__file__ = "/env/site-packages/kit.py"
        monkeypatch.setitem(sys.modules, module.__name__, module)
    kit.config, config.SIZE, config.RNG = config, 1, np.random.default_rng(0)
    exec(f"{KIT}crop = Crop(types.SimpleNamespace(scale=1, epoch=0))", vars(kit))
    snapshot = snapshot_of([kit.crop])
    exec(change, vars(kit))
    assert snapshot.changes() == [path] * bool(path) and snapshot.walk.generators == [config.RNG]


def test_functions_tell_the_datasets_of_ranks_apart():
    def summary(function):
        return snapshot_of([function]).summaries(anywhere=True)

    assert summary(lambda y: y + 1) != summary(lambda y: y + 2)
    assert summary(min) != summary(max) and summary(min) == summary(min)
