"""The command line keeps users' files, and their text stays text."""

import json
import shlex

import pytest
from typer.testing import CliRunner

import autotune
from autotune.cli import app
from autotune.cli.output import check_outputs
from autotune.schema.arguments import parse_memory_limit, parse_space

CONFIG = {
    "format": "loader-autotune/config",
    "version": 1,
    "loaders": {"train": {"num_workers": 2}},
}
KINDS = {
    "config": json.dumps(CONFIG),
    "html": "<!doctype html>\n<head>\n<title>DataLoader tuning report</title>",
    "run": json.dumps({"format": "loader-autotune/run", "version": 1}),
    "source": 'print("loader-autotune/config")',
    "other json": "{}",
}


@pytest.mark.parametrize("holds", KINDS)
@pytest.mark.parametrize("flag", range(3))
def test_an_output_replaces_only_its_own_kind(flag, holds, tmp_path):
    file = tmp_path / "data.py"
    outputs = [file if number == flag else None for number in range(3)]
    file.touch()
    check_outputs(*outputs)
    file.write_text(KINDS[holds])
    if holds == list(KINDS)[flag]:
        check_outputs(*outputs)
    else:
        with pytest.raises(autotune.TuneError, match="left as it is"):
            check_outputs(*outputs)


def invoke(tmp_path, command, *arguments, **loader):
    file = tmp_path / "loader.json"
    file.write_text(json.dumps({**CONFIG, "loaders": {"train": {"num_workers": 2, **loader}}}))
    return CliRunner().invoke(app, [command, str(file), *arguments])


def test_a_prefix_stays_one_word_in_a_shell(tmp_path):
    hydra = invoke(tmp_path, "export", "--format", "hydra", "--prefix", "a b;$(c)")
    assert shlex.split(hydra.stdout) == ["++a b;$(c).num_workers=2"]
    variables = invoke(tmp_path, "export", "--format", "env", "--prefix", "a;b")
    assert "letters, digits" in str(variables.exception)


def test_check_prints_no_escapes_from_the_file(tmp_path):
    printed = invoke(tmp_path, "check", tuned_for={"gpu": "\x1b]0;x\x07"}).stdout
    assert "another job" in printed and "\x1b" not in printed and "\x07" not in printed


def test_huge_input_is_refused_with_a_message(tmp_path):
    (tmp_path / "space.toml").write_text("a." * 300_000 + "b = 1")
    with pytest.raises(autotune.TuneError, match="limit of 32 KiB"):
        parse_space(tmp_path / "space.toml")
    for size in ("9" * 400, 10**5000, "1e99999"):
        with pytest.raises(autotune.TuneError, match="memory_limit"):
            parse_memory_limit(size)
    for version in ("9" * 5000, f'"{"9" * 5000}"', '"²"'):
        text = json.dumps(CONFIG).replace('"version": 1', f'"version": {version}')
        (tmp_path / "loader.json").write_text(text, encoding="utf-8")
        with pytest.raises(autotune.TuneError, match=r"loader\.json"):
            autotune.load(tmp_path / "loader.json")
