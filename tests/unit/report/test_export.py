"""`autotune export`."""

import pytest
from typer.testing import CliRunner

from autotune import LoaderConfig
from autotune.cli import app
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
        ("env", "export NUM_WORKERS=4\nexport PIN_MEMORY=true"),
    ],
)
def test_export(tmp_path, style, text):
    LoaderConfig(num_workers=4, pin_memory=True).save(tmp_path / "loader.json")
    assert invoke("export", tmp_path / "loader.json", "--format", style).strip() == text


def test_export_of_a_named_loader_without_workers():
    arguments = ("--format", "hydra", "--name", "eval", "--prefix", "val")
    text = invoke("export", FIXTURES / "config-v1.json", *arguments)
    assert text.split() == ["++val.num_workers=0", "++val.prefetch_factor=null"]
