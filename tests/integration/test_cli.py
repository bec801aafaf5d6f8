import json
import shlex

import pytest
from test_export import invoke

from kit import cli, write

pytestmark = pytest.mark.programs

JOB = """
    import argparse
    import kit

    argparse.ArgumentParser().parse_args()
    print("noise")
    loader = kit.slow_loader()
    shorter = kit.DataLoader(kit.Slow(100), 8)

    def make_step(fails=False):
        return lambda batch: print("more noise", 1 / (not fails))
"""


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "job.py", JOB)
    return tmp_path


def test_tune_save_report_and_check(folder):
    command = (
        "tune job.py:loader --step job:make_step() --set num_workers=0,2 --json --run-step here"
    )
    outputs = "-o loader.json --record run.json --html report.html"
    done = cli(*f"{command} {outputs}".split(), cwd=folder)
    report = json.loads(done.stdout)
    assert report["config"]["num_workers"] == 2 and "trial 1" in done.stderr
    assert json.loads(invoke("report", folder / "run.json", "--json")) == report
    assert (folder / "report.html").read_text().count("<svg") == 4
    assert "matches this machine" in invoke("check", folder / "loader.json")

    saved = json.loads((folder / "loader.json").read_text())
    saved["loaders"]["train"]["samples_per_second"] = 1e6
    (folder / "loader.json").write_text(json.dumps(saved))
    checked = cli("check", "loader.json", "job.py:shorter", "--measure", cwd=folder, code=1).stdout
    assert "length was 2000, now 100" in checked and "0% of the saved" in checked


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("tune job.py", "is not a target"),
        ("tune gone.py:loader", "no Python file gone.py"),
        ("tune gone:loader", "No module named 'gone'"),
        ("tune gone.py:loader -o nowhere/loader.json", "there is no folder"),
        ("tune gone.py:loader -o a --html a", "named twice"),
        ("tune job.py:loader --set workers=2", "did you mean 'num_workers'"),
        ("tune job.py:make_step(open)", "must be literals"),
        ("tune job.py:laoder", "did you mean 'loader'"),
        ("tune job.py:loader --step job.py:make_step(True)", 'job.py", line'),
        ("report gone.json", "cannot be read"),
        ("run gone.py", "no script"),
    ],
)
def test_bad_input_ends_without_a_traceback_of_ours(folder, arguments, cause):
    done = cli(*shlex.split(arguments), cwd=folder, code=2)
    assert cause in done.stderr and "autotune/cli/" not in done.stderr and not done.stdout


def test_verbose_says_why_settings_were_tried(folder):
    done = cli(*["tune", "job.py:loader", "--set", "num_workers=0,2", "--json", "-v"], cwd=folder)
    assert json.loads(done.stdout)["config"]["num_workers"] == 2
    assert "autotune.search.proposals: 2 workers" in done.stderr and "recommending" in done.stderr
