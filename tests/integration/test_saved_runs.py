"""From a real tuning to a plan, its export and a comparison, through the command."""

import json

import pytest

from kit import cli, python, write

pytestmark = pytest.mark.programs

JOB = """
    import argparse
    import kit

    def make_loader(seconds=0.005, workers=0, batch_size=8):
        return kit.DataLoader(kit.Slow(seconds=seconds), batch_size, num_workers=workers)

    if __name__ == "__main__":
        parser = argparse.ArgumentParser()
        parser.add_argument("--workers", type=int, default=0)
        parser.add_argument("--batch-size", type=int, default=8)
        print(make_loader(**vars(parser.parse_args())).num_workers)
"""


def test_record_plan_export_and_compare(tmp_path):
    def autotune(command, code=0):
        return cli(*command.split(), cwd=tmp_path, code=code)

    write(tmp_path / "job.py", JOB)
    options = "--step-time 20ms --set num_workers=0,2 --set prefetch_factor=2"
    autotune(f"tune job.py:make_loader(0.005) {options} --record old.json")
    autotune(f"tune job.py:make_loader(0.04) {options} --record new.json")

    # What is planned follows from timings, so the unit tests judge that.
    plan = json.loads(autotune("plan old.json --step-time 8ms --json -o loader.json").stdout)
    flags = autotune("export loader.json --format argparse").stdout.split()
    assert int(python("job.py", *flags, cwd=tmp_path).stdout) == plan["num_workers"]

    report = json.loads(autotune("compare old.json new.json --json", code=1).stdout)
    assert "loading" in report["regressions"] and report["changed_stage"] == "waiting on storage"
    assert "No regression" in autotune("compare old.json old.json").stdout
    assert "holds no trials" in autotune("compare old.json loader.json", code=2).stderr
