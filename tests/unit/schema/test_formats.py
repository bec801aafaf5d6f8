"""Configs and spaces, as files."""

import json
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import autotune
from autotune import LoaderConfig, SearchSpace, TuneError
from autotune.machine.fingerprint import take_fingerprint
from autotune.schema.arguments import parse_space
from kit import FIXTURES, Slow, slow_loader
from search_spaces.space import PRESETS

CONFIG = (FIXTURES / "config-v1.json").read_text()


SPACE = 'num_workers = { min = 1, max = 8 }\nprefetch_factor = [2, 4]\nmemory_limit = "8GiB"\n'


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.none() | st.integers(1, 99), st.none() | st.integers(1, 99), st.none() | st.booleans())
def test_a_config_survives_saving(tmp_path_factory, size, workers, pin):
    config = LoaderConfig(batch_size=size, num_workers=workers, pin_memory=pin)
    file = tmp_path_factory.mktemp("saved") / "loader.json"
    config.save(file)
    assert autotune.load(file) == config and list(file.parent.iterdir()) == [file]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_files_as_people_save_them(tmp_path, encoding):
    config, space = tmp_path / "loader.json", tmp_path / "space.toml"
    config.write_bytes(CONFIG.replace(": 4,", ': "4",').replace("\n", "\r\n").encode(encoding))
    edited = SPACE.replace("8GiB", "8 gib").replace("[2, 4]", '["4", 2]')
    space.write_bytes(edited.replace("\n", "\r\n").encode(encoding))
    assert autotune.load(config) == autotune.load(FIXTURES / "config-v1.json")
    assert parse_space(space) == SearchSpace(
        num_workers={"min": 1, "max": 8}, prefetch_factor=[2, 4], memory_limit=2**33
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        (CONFIG[:90], "cut short"),
        ("[" * 100_000, "nested deeper"),
        ("[1]", "not a file of loader-autotune"),
        (" " * 2**24 + CONFIG, "larger than the limit"),
        (CONFIG.replace('"version": 1', '"version": 4'), "Upgrade"),
        (CONFIG.replace("num_workers", "num_wrokers"), "did you mean 'num_workers'"),
        (CONFIG.replace('"num_workers": 4', '"num_workers": -1'), "num_workers"),
        (CONFIG.replace('"num_workers": 4', '"num_workers": 0'), "needs num_workers above 0"),
        ('{"format": "loader-autotune/run", "version": 1, "run": {}}', "damaged"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_config_is_refused_by_name(tmp_path, text, cause):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(TuneError, match=f"bad.json.*{cause}"):
        autotune.load(tmp_path / "bad.json")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("batchsize = 4", "did you mean 'batch_size'"),
        ("num_workers = []", "empty"),
        ("num_workers = true", "whole number"),
        ("num_workers = { min = 4, max = 2 }", "swap them"),
        ("num_workers = [", "malformed"),
    ],
)
def test_a_bad_space_is_refused_by_name(tmp_path, text, cause):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(TuneError, match=f"bad.toml.*{cause}"):
        parse_space(tmp_path / "bad.toml")


def test_presets_and_sizes():
    assert len({parse_space(name) for name in PRESETS}) == 5
    assert parse_space("default") == SearchSpace()
    assert SearchSpace(memory_limit="8 GB").memory_limit == 8 * 10**9


def test_an_illegal_config_or_space_is_a_tune_error():
    with pytest.raises(TuneError, match="needs num_workers above 0"):
        LoaderConfig(num_workers=0, prefetch_factor=2)
    with pytest.raises(ValueError, match="did you mean"):
        SearchSpace(workers=2)


def test_a_mismatch_warns_once_or_fails_or_is_ignored():
    config = LoaderConfig(num_workers=1, tuned_for=take_fingerprint(slow_loader()))
    other = DataLoader(Slow(777), 8)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        config.apply(slow_loader())
        config.apply(other, on_mismatch="ignore")
        assert not seen
        config.apply(other)
        config.apply(other)
    assert len(seen) == 1 and "length was 2000, now 777" in str(seen[0].message)
    with pytest.raises(TuneError, match="another job"):
        config.apply(other, on_mismatch="error")


def test_only_a_config_with_a_shortcut_needs_version_2(tmp_path):
    file = tmp_path / "loader.json"
    LoaderConfig(num_workers=2, sample_cache=False, read_threads=0, sample_cache_dir="x").save(file)
    saved = json.loads(file.read_text())
    assert (saved["version"], saved["loaders"]) == (1, {"train": {"num_workers": 2}})
    LoaderConfig(read_threads=4).save(file)
    assert json.loads(file.read_text())["version"] == 2
    with pytest.raises(TuneError, match=r"read_threads.*apply.*run --config"):
        autotune.load(file).kwargs()
