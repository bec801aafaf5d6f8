"""The forms of `plan` and `compare`, their files, and bad input."""

import json
from dataclasses import replace

import pytest
from test_forms import HOSTILE
from typer.testing import CliRunner

import autotune
from autotune.cli import app
from autotune.result import run_as_json
from autotune.schema.records import Part
from kit import FIXTURES
from runs import made_up_run

RELEASE = FIXTURES / "release-0.1.0"
TUNED, LIVE = RELEASE / "run-tune.json", RELEASE / "run-live.json"


def invoke(*arguments, code=0):
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == code, done.output
    return done.stdout


def saved(path, run):
    path.write_text(run_as_json(run))
    return path


@pytest.mark.parametrize("file", sorted(FIXTURES.rglob("run-*.json")), ids=lambda file: file.name)
def test_released_runs_are_planned_and_compared(file):
    plan, comparison = invoke("plan", file), invoke("compare", file, file)
    assert "(estimated)" in plan and "#SBATCH --cpus-per-task=" in plan
    assert "No regression" in comparison and "loading" in comparison
    assert max(map(len, (plan + comparison).splitlines())) <= 80


def test_a_plan_saves_a_config_and_a_page(tmp_path):
    config, page = tmp_path / "loader.json", tmp_path / "plan.html"
    options = ("--step-time", "5ms", "--cores", 8, "--ranks-per-node", 2, "--base-memory", "1GiB")
    plan = json.loads(invoke("plan", LIVE, *options, "--json", "-o", config, "--html", page))
    loaded = autotune.load(config)
    assert loaded.num_workers == plan["config"]["num_workers"] > 6 and plan["basis"] == "estimated"
    assert loaded.samples_per_second == pytest.approx(plan["samples_per_second"], rel=1e-3)
    assert (loaded.tuned_for.cores, loaded.tuned_for.ranks) == (4, 2)
    request = plan["request"]
    memory = request["memory_bytes"] >> 20
    assert 2048 < memory < 3072 and f"--cpus=8 --memory={memory}m" in request["docker"][0]
    assert page.read_text().count("<svg") == 1 and "Speed against cores" in page.read_text()
    assert "| planned | 8 |" in invoke("plan", LIVE, *options, "--markdown", "--html", page)


def test_compare_exits_with_1_and_keeps_user_text_as_text(tmp_path):
    old = saved(tmp_path / "old.json", made_up_run(blocked=0.01, cpu=0.01))
    parts = (Part("reading", "read", 0.02), Part(f"{HOSTILE}\nx", "transform", 0.1))
    slower = made_up_run(blocked=0.01, cpu=0.11, breakdown=parts)
    slower = replace(slower, fingerprint=replace(slower.fingerprint, gpu=HOSTILE))
    new, page = saved(tmp_path / "new.json", slower), tmp_path / "page.html"
    text = invoke("compare", old, new, "--html", page, code=1)
    assert text.startswith("Regression") and "other-machine" in text and "\x1b" not in text
    assert "<img" not in page.read_text() and page.read_text().count("<svg") == 1
    assert "<img" not in invoke("compare", old, new, "--markdown", code=1).replace("\\<", "")
    report = json.loads(invoke("compare", old, new, "--json", code=1))
    assert report["regression"] and report["changed_stage"].startswith("<img")
    assert "No regression" in invoke("compare", old, new, "--tolerance", "900%")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("plan", RELEASE / "config.json"), "holds no trials"),
        (("plan", TUNED, "--step-time", "fast"), "not a duration"),
        (("plan", TUNED, "--step-time", "1e99"), "over an hour"),
        (("plan", TUNED, "--base-memory", "much"), "not a size"),
        (("plan", TUNED, "-o", TUNED), "named twice"),
        (("plan", TUNED, "-o", LIVE), "is not a config"),
        (("compare", TUNED, "gone.json"), "cannot be read"),
        (("compare", TUNED, LIVE, "--tolerance", "10"), "Give 10%"),
        (("compare", TUNED, LIVE, "--tolerance", "-5%"), "Give 10%"),
        (("compare", TUNED, LIVE, "--html", LIVE), "left as it is"),
    ],
)
def test_bad_input_names_its_cause(arguments, cause):
    with pytest.raises(autotune.TuneError, match=cause):
        invoke(*arguments)


def test_a_page_replaces_only_one_of_its_own_kind(tmp_path):
    invoke("compare", TUNED, TUNED, "--html", tmp_path / "page.html")
    with pytest.raises(autotune.TuneError, match="is not a DataLoader plan"):
        invoke("plan", TUNED, "--html", tmp_path / "page.html")


@pytest.mark.parametrize("command", ["plan", "compare"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda run: run.update(trials=[]),
        lambda run: run["limits"].update(cores=0),
        lambda run: run["limits"].update(ranks=0),
        lambda run: run["recommended"].update(samples_per_second=float("nan")),
        lambda run: run["trials"][0]["timing"].update(samples_per_batch=0),
        lambda run: run["trials"][0]["timing"].update(reads=[[-1, 0]]),
    ],
)
def test_an_edited_run_is_refused_and_never_taken_for_a_regression(tmp_path, command, damage):
    body = json.loads(TUNED.read_text())
    damage(body["run"])
    (file := tmp_path / "run.json").write_text(json.dumps(body))
    with pytest.raises(autotune.TuneError, match=r"run\.json (lacks|is damaged)"):
        invoke(command, file, *[file][: command == "compare"])
