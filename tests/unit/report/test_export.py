"""`autotune export`."""

import argparse
import shlex

import pytest
from typer.testing import CliRunner

from autotune import LoaderConfig, TuneError
from autotune.cli import app
from autotune.report.export import export, parse_knobs
from autotune.schema.records import Fingerprint
from kit import FIXTURES


def invoke(*arguments):
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0
    return done.stdout


@pytest.mark.parametrize(
    ("style", "text"),
    [
        ("python", "loader_kwargs = dict(num_workers=4, pin_memory=True)"),
        ("hf", "--dataloader_num_workers 4 --dataloader_pin_memory True"),
        ("hydra", "++data.num_workers=4 ++data.pin_memory=true"),
        ("argparse", "--workers 4"),
        ("env", "export NUM_WORKERS=4\nexport PIN_MEMORY=true"),
    ],
)
def test_export(tmp_path, style, text):
    LoaderConfig(num_workers=4, pin_memory=True).save(tmp_path / "loader.json")
    assert invoke("export", tmp_path / "loader.json", "--format", style).strip() == text


def test_export_of_a_named_loader_without_workers():
    arguments = ("--format", "hydra", "--name", "eval", "--prefix", "val", "--knobs", "all")
    text = invoke("export", FIXTURES / "config-v1.json", *arguments)
    assert text.split() == ["++val.num_workers=0", "++val.prefetch_factor=null"]


TUNED = LoaderConfig(batch_size=64, num_workers=4, prefetch_factor=8, pin_memory=True, threads=1)


def exported(style, knobs=None, config=TUNED):
    return export(config, style, None, knobs and parse_knobs(knobs, style))


def test_hydra_gets_only_the_keys_that_data_modules_usually_take():
    text, notes = exported("hydra")
    assert text == "++data.batch_size=64 ++data.num_workers=4 ++data.pin_memory=true"
    assert "no word for threads" in notes[0] and "prefetch_factor=8" in notes[1]


def test_no_workers_add_no_key_to_hydra_either():
    text, [note] = exported("hydra", config=LoaderConfig(num_workers=0))
    assert text == "++data.num_workers=0" and "prefetch_factor=None" in note


def test_argparse_reads_the_flags():
    parser = argparse.ArgumentParser()
    parser.add_argument("-j", "--workers", type=int)
    parser.add_argument("--batch-size", type=int)
    assert vars(parser.parse_args(exported("argparse")[0].split())) == {
        "workers": 4,
        "batch_size": 64,
    }
    parser.add_argument("--pin-mem", action="store_true")
    text, notes = exported("argparse", "num_workers=-j, pin-memory=pin-mem")
    assert shlex.split(text) == ["-j", "4", "--pin-mem"] and not notes
    assert parser.parse_args(text.split()).pin_mem


def test_a_switch_that_is_off_gets_a_note_and_no_flag():
    text, [note] = exported("argparse", "all", LoaderConfig(num_workers=2, pin_memory=False))
    assert text == "--workers 2" and "pin_memory" in note


@pytest.mark.parametrize(
    ("style", "knobs", "text"),
    [
        ("python", "num_workers=jobs", "loader_kwargs = dict(jobs=4)"),
        ("python", "threads", "loader_kwargs = dict()\ntorch.set_num_threads(1)"),
        ("hf", "batch_size=per_device_eval_batch_size", "--per_device_eval_batch_size 64"),
        ("hydra", "prefetch_factor=loader.prefetch", "++data.loader.prefetch=8"),
        ("hydra", "threads=threads,in_order", "++data.threads=1"),
        ("env", "num_workers=JOBS,threads", "export JOBS=4\nexport OMP_NUM_THREADS=1"),
    ],
)
def test_knobs_are_chosen_and_renamed(style, knobs, text):
    assert exported(style, knobs) == (text, [])


@pytest.mark.parametrize(
    ("style", "knobs", "cause"),
    [
        ("hydra", "workers", "did you mean 'num_workers'"),
        ("hydra", "", "unknown knob"),
        ("argparse", "num_workers=a;b", "cannot be a name"),
        ("env", "num_workers=a-b", "cannot be a name"),
        ("python", "num_workers=", "cannot be a name"),
    ],
)
def test_bad_knobs_are_refused(style, knobs, cause):
    with pytest.raises(TuneError, match=cause):
        parse_knobs(knobs, style)


def test_a_config_for_several_ranks_says_that_it_is_for_each():
    config = LoaderConfig(num_workers=2, tuned_for=Fingerprint(ranks=4))
    assert "one rank" in exported("argparse", config=config)[1][0]
