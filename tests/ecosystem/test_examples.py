"""The examples, as a user runs them."""

import sys

import pytest

import autotune
from kit import ROOT, python, torchrun

EXAMPLES = ROOT / "examples"


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(EXAMPLES), *sys.path])
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    import image_folder

    return image_folder.write_photos(200)


def test_a_folder_is_tuned_and_its_config_reused(photos, tmp_path):
    assert "before random_crop" in python(EXAMPLES / "image_folder.py", photos, cwd=tmp_path).stdout
    reused = python(EXAMPLES / "saved_config.py", "loader.json", photos, cwd=tmp_path)
    assert "epoch 1" in reused.stdout and "another job" not in reused.stderr


def test_the_gpu_example_also_runs_without_one(photos):
    assert "samples/s" in python(EXAMPLES / "gpu.py", photos).stdout


def test_the_torchrun_example(photos, tmp_path):
    output = python(*torchrun(), EXAMPLES / "ranks.py", photos, cwd=tmp_path).stdout
    assert output.count("DataLoader(") == 1
    assert autotune.load(tmp_path / "loader.json").tuned_for.ranks == 2
