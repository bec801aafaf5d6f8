"""A knob is one row of the table, plus the code that gives it effect."""

import json
import shutil

import pytest

from kit import ROOT, python, write

ROW = """
    warp: bool = Knob(column="warped", drawback="None.", loader_argument=False).default(False)

    def change("""
EFFECT = """    if setup.settings.warp:
        setup.source.inner.dataset.seconds /= 10
    only_receives ="""


def edit(file, old, new):
    assert file.read_text().count(old) == 1
    file.write_text(file.read_text().replace(old, new))


@pytest.mark.programs
def test_a_row_is_searched_saved_reported_and_leaves_old_files_working(tmp_path):
    for folder in ("autotune", "search_spaces", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    edit(tmp_path / "search_spaces/knobs.py", "\n    def change(", ROW)
    edit(tmp_path / "autotune/measure/child_tasks.py", "    only_receives =", EFFECT)
    write(tmp_path / "job.py", "import kit\nloader = kit.slow_loader()")

    def cli(command):
        return python("-m", "autotune", *command.split(), cwd=tmp_path)

    report = cli("tune job.py:loader --set warp=auto --set num_workers=0 -o a.json --html a.html")
    assert "warped" in report.stdout and "<th>warped</th>" in (tmp_path / "a.html").read_text()
    assert json.loads((tmp_path / "a.json").read_text())["loaders"]["train"]["warp"] is True
    assert "export WARP=true" in cli("export a.json --format env").stdout
    assert "no word for warp" in cli("export a.json --format hf").stderr
    released = "tests/unit/test_released.py"
    python("-m", "pytest", "-k", "cache or opens or presets", released, cwd=tmp_path)
