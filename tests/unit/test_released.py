"""What release 0.1.0 offered and saved. No later release may break it."""

import inspect
import json
import pickle
import shutil
from dataclasses import asdict
from operator import attrgetter

import pytest
import typer
from torch.utils.data import DataLoader

import autotune
import autotune.integrations.transformers
from autotune import LoaderConfig, SearchSpace
from autotune.cli import app
from autotune.fast.options import FastOptions
from autotune.live.tuner import LiveTuner
from autotune.machine import fingerprint
from autotune.platform import system
from autotune.report import text
from autotune.result import load_run
from autotune.schema.records import Workload
from kit import FIXTURES, ROOT, slow_loader, wait

RELEASE = FIXTURES / "release-0.1.0"
FAST = FIXTURES / "release-39950d8"
INTERFACE = json.loads((RELEASE / "interface.json").read_text())


def holds_all_of(loaded, saved):
    """Fields that the file lacks get their defaults."""
    if isinstance(saved, dict):
        return all(holds_all_of(loaded[name], value) for name, value in saved.items())
    if isinstance(saved, list):
        return len(loaded) == len(saved) and all(map(holds_all_of, loaded, saved))
    return loaded == saved


@pytest.mark.parametrize(
    "file", [*sorted(FIXTURES.glob("config-*.json")), *FIXTURES.glob("release-*/config.json")]
)
def test_a_config_opens_whole(file):
    saved = json.loads(file.read_text())["loaders"]
    for name, fields in saved.items():
        assert autotune.load(file, name=name).model_dump(mode="json", exclude_none=True) == fields
    assert autotune.load(file).num_workers == saved["train"]["num_workers"]


@pytest.mark.parametrize(
    "file",
    sorted([*FIXTURES.rglob("run-*.json"), *FIXTURES.glob("release-*/cache/*")]),
    ids=lambda f: f.name,
)
def test_a_run_opens_whole(file):
    run = load_run(file)
    assert holds_all_of(json.loads(json.dumps(asdict(run))), json.loads(file.read_text())["run"])
    assert autotune.load(file).num_workers == run.recommended.settings.num_workers


def test_the_json_report_keeps_its_keys_and_values():
    report = json.loads(text.json_report(load_run(RELEASE / "run-tune.json")))
    assert holds_all_of(report, json.loads((RELEASE / "report.json").read_text()))


def test_pickles_open():
    config = pickle.loads((RELEASE / "config.pickle").read_bytes())
    assert config == autotune.load(RELEASE / "config.json")
    loader = pickle.loads((RELEASE / "adaptive.pickle").read_bytes())
    assert (loader.dataset, loader.batch_size) == (range(64), 8)
    assert type(loader) is not DataLoader and isinstance(loader, DataLoader)
    assert loader.__reduce_ex__(4)[1] == (DataLoader, None, 2**30, None, False)


def test_pickles_with_shortcuts_open():
    names = ("config", "space", "fast", "adaptive")
    config, space, fast, adaptive = (
        pickle.loads((FAST / f"{n}.pickle").read_bytes()) for n in names
    )
    assert config == autotune.load(FAST / "config.json") and config.sample_cache
    assert (space.sample_cache, space.static_data) == ("auto", False)
    assert (fast.dataset, fast.batch_size) == (adaptive.dataset, 8) == (range(64), 8)
    assert fast._autotune_reads.fast_options == FastOptions(None, 2**20, True)
    assert adaptive._autotune_tuner.space == space


def test_cache_entries_are_still_found(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "usable_cores", lambda ranks: (2.0, "the machine"))
    monkeypatch.setattr(fingerprint, "total_memory", lambda: 2**34)
    monkeypatch.setattr(fingerprint, "visible_gpu_name", lambda: None)
    monkeypatch.setattr(system, "unused_descriptors", lambda: None)
    cache = shutil.copytree(RELEASE / "cache", tmp_path / "cache")
    space = {"num_workers": {"min": 0, "max": 4}, "prefetch_factor": [2, 4]}
    result = autotune.tune(slow_loader(), wait, space=space, cache=cache, cache_key="job")
    assert result.trials == load_run(RELEASE / "run-tune.json").trials

    shutil.copytree(FAST / "cache", cache, dirs_exist_ok=True)
    space = dict.fromkeys(["sample_cache", "read_threads", "batched_reads"], "auto")
    result = autotune.tune(slow_loader(), wait, space=space, cache=cache, cache_key="job")
    assert result.trials == load_run(FAST / "run-tune.json").trials

    tuner = LiveTuner(cache, None)
    tuner.start(slow_loader(), Workload(), None)
    assert tuner.settled and tuner.wanted.num_workers == 6


def test_names_and_attributes():
    assert all(hasattr(autotune, name) for name in INTERFACE["names"])
    assert all(hasattr(autotune.Result, name) for name in INTERFACE["result"])
    assert holds_all_of(LoaderConfig().model_dump(), INTERFACE["config"])


@pytest.mark.parametrize(("name", "released"), INTERFACE["signatures"].items())
def test_arguments_keep_their_places_and_defaults(name, released):
    now = [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(attrgetter(name)(autotune)).parameters.values()
    ]
    assert now[: len(released)] == released
    assert all(default is not None for *_, default in now[len(released) :])


@pytest.mark.parametrize(("name", "released"), INTERFACE["commands"].items())
def test_flags(name, released):
    command = typer.main.get_command(app).commands[name]
    assert set(released) <= {flag for parameter in command.params for flag in parameter.opts}


@pytest.mark.parametrize(("name", "released"), INTERFACE["presets"].items())
def test_presets(name, released):
    assert holds_all_of(SearchSpace.of(name).model_dump(mode="json"), released)


def test_finding_codes():
    source = "".join(file.read_text() for file in (ROOT / "autotune").rglob("*.py"))
    assert not [code for code in INTERFACE["findings"] if f'"{code}"' not in source]
