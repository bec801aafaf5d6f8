"""The arena's bookkeeping. Its speed targets are not tests."""

import sys
from contextlib import nullcontext

import arena
import journal
import judge
import pytest
import workloads

OPTIONS = {"tuners": ["four"], "rounds": 1}


def test_a_resumed_run_measures_only_what_is_missing_and_prints_it_all(
    tmp_path, monkeypatch, capsys
):
    scores, asked = {"photos": 1.0, "remote": 4.0}, []

    def contest(name, **terms):
        asked.append(name)
        if asked == ["photos", "remote"]:
            raise KeyboardInterrupt
        return [arena.Entry("four", {"num_workers": 4}, 3, {}, False, scores[name], [1], [], None)]

    monkeypatch.setattr(arena, "contest", contest)
    monkeypatch.setattr(sys, "argv", ["", "-w", *scores, "--journal", str(tmp_path / "run.json")])
    monkeypatch.setattr(arena, "processor", lambda: "the first CPU")
    with pytest.raises(KeyboardInterrupt):
        arena.main()
    cut_off = capsys.readouterr().out
    monkeypatch.setattr(arena, "processor", lambda: "another CPU")
    arena.main()
    resumed = capsys.readouterr().out
    assert asked == ["photos", "remote", "remote"]
    assert "photos" in cut_off and resumed.startswith(cut_off)
    assert "on the first CPU" in cut_off and "on another CPU" in resumed
    assert resumed.splitlines()[-1].split() == ["four", "2.000", "4.00", "6", "8"]


def test_results_of_other_options_or_code_are_refused_and_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "ROOT", tmp_path)
    path = tmp_path / "run.json"
    journal.Journal(path, OPTIONS).add("photos", [])
    before = path.read_text()
    with pytest.raises(ValueError, match="other rounds"):
        journal.Journal(path, {**OPTIONS, "rounds": 2})
    (tmp_path / "autotune").mkdir()
    (tmp_path / "autotune" / "api.py").write_text("changed = True")
    with pytest.raises(ValueError, match="other code"):
        journal.Journal(path, OPTIONS)
    assert path.read_text() == before


@pytest.mark.parametrize("text", ["notes", "[]", '{"num_workers": 4}'])
def test_another_file_is_not_overwritten(tmp_path, text):
    path = tmp_path / "mine.json"
    path.write_text(text)
    with pytest.raises(ValueError, match="not an arena journal"):
        journal.Journal(path, OPTIONS)
    assert path.read_text() == text


def test_a_journal_that_cannot_be_written_fails_before_any_work(tmp_path):
    with pytest.raises(ValueError, match="cannot write"):
        journal.Journal(tmp_path / "missing" / "run.json", OPTIONS)


def test_one_slow_epoch_does_not_decide_a_score(monkeypatch):
    seconds = {1: iter([1.0] * 3), 2: iter([5.0, 1.0, 1.0])}

    def answers(function, workload, settings):
        return nullcontext(seconds[settings["num_workers"]].__next__)

    monkeypatch.setattr(judge, "answers", answers)
    steady, unlucky = {"num_workers": 1}, {"num_workers": 2}
    epochs = judge.compare(workloads.stragglers, [steady, unlucky], rounds=3)
    assert epochs(unlucky) == [5.0, 1.0, 1.0]
