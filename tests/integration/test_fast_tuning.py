"""`space="fast"` through tune, adaptive, saved configs and the command."""

import itertools
import json
import pickle

import pytest
import torch
from fast_kit import HALF, Data, Scale, epochs, fast, noise, reads_of
from torch.utils.data import DataLoader

import autotune
from autotune.report.text import json_report
from kit import FEW, Rows, Stream, adaptive, cli, message, slow, tune, write

FAST = {**FEW, "sample_cache": "auto", "read_threads": "auto", "batched_reads": "auto"}


def read(index):
    return slow(torch.arange(8.0) + index, 0.01)


def make_loader(**options):
    return DataLoader(Data(Scale(2), noise, read=read, length=160), 8, shuffle=True, **options)


def test_tune_reports_saves_and_gives_the_stock_batches(tmp_path):
    own = make_loader()
    result = tune(own, space={**FAST, "sample_cache_dir": tmp_path / "samples"})
    config, text = result.config, " ".join(str(result).split())
    assert config.sample_cache and result.loader.dataset is own.dataset
    assert f"in {tmp_path}"[:20] in text and "100% of the data. The first epoch" in text
    assert json.loads(json_report(result._run))["cache"]["first_epoch_samples_per_second"]

    config.save(tmp_path / "config.json")
    result.save(tmp_path / "run.json")
    assert autotune.load(tmp_path / "config.json") == autotune.load(tmp_path / "run.json") == config
    expected = epochs(make_loader(num_workers=config.num_workers), count=2)
    for loader in (result.loader, config.apply(own)):
        torch.testing.assert_close(epochs(loader, count=2), expected, rtol=0, atol=0)
        assert reads_of(loader).hit_share == HALF
    assert not list((tmp_path / "samples").iterdir())


def test_the_default_space_estimates_the_gain_and_stays_stock():
    result = tune(make_loader())
    assert 'space="fast"' in message(result, "closed-knob")
    assert type(result.loader) is DataLoader and "sample_cache" not in result.config.kwargs()


def test_data_larger_than_the_limit_is_cached_in_part():
    loader = DataLoader(Rows(400, lambda index: slow(torch.full((250_000,), 1.0 * index))), 4)
    space = {"num_workers": 0, "sample_cache": True}
    result = tune(loader, space=space, memory_limit="200MiB")
    assert 0.2 < result._run.workload.shortcuts.share < 0.5
    assert result.host_memory_bytes <= 200 * 2**20 > result.config.sample_cache_bytes
    assert [batch[0, 0] for _ in range(2) for batch in result.loader] == 2 * [*range(0, 400, 4)]
    assert 0.1 < reads_of(result.loader).hit_share < 0.25


def test_it_says_why_nothing_is_cached():
    result = tune(DataLoader(Stream(shards=2), 4), space=FAST)
    assert "stream" in message(result, "not-cached") and type(result.loader) is DataLoader


def test_a_bad_folder_is_refused(tmp_path):
    file = write(tmp_path / "file", "")
    with pytest.raises(autotune.TuneError, match="sample_cache_dir"):
        tune(make_loader(), space={**FAST, "sample_cache_dir": file})


@pytest.mark.parametrize("num_workers", [0, 2])
def test_adaptive_gives_what_it_gives_without_the_shortcuts(num_workers):
    loader = adaptive(make_loader(num_workers=num_workers), space="fast")
    expected = epochs(adaptive(make_loader(num_workers=num_workers)))
    torch.testing.assert_close(epochs(loader), expected, rtol=0, atol=0)
    assert autotune.metrics(loader)["loader/cache_hits"] > 0.3


def test_adaptive_stops_recommending_a_cache_that_it_has_dropped():
    def rescale(epoch, dataset):
        dataset.transform.transforms[0].factor = epoch

    loader = adaptive(make_loader(num_workers=2), space="fast")
    expected = epochs(adaptive(make_loader(num_workers=2)), rescale, count=4)
    torch.testing.assert_close(epochs(loader, rescale, count=4), expected, rtol=0, atol=0)
    assert not type(loader)._autotune_tuner.wanted.sample_cache


@pytest.mark.parametrize("workers", [0, 1])
def test_an_endless_sampler_gets_a_cache_that_is_seen_to_fill(workers):
    sampler = itertools.cycle(range(160))
    plain = DataLoader(make_loader().dataset, 8, sampler=sampler, num_workers=workers)
    loader = adaptive(plain, space=FAST)
    for number, (_, labels) in enumerate(itertools.islice(loader, 5000)):
        assert labels[0] == number * 8 % 160
        tuner = loader._autotune_tuner
        if (found := tuner.workload.shortcuts) and not found.is_filling and tuner.settled:
            break
    assert found.cut and not found.is_filling and tuner.shortcuts.hit_share > 0


def test_a_change_in_mid_epoch_leaves_the_general_knobs_on():
    loader = adaptive(make_loader(), space={**FAST, "num_workers": [0, 2], "call_cache": "auto"})
    list(loader)
    for _ in range(2):
        for _ in loader:
            loader.dataset.transform.transforms[0].factor += 1
    tuner = loader._autotune_tuner
    assert "mid-epoch" in tuner.why_untuned and tuner.shortcuts.untuned_knobs == ("call_cache",)


def test_a_pickled_or_rebuilt_loader_keeps_its_shortcuts():
    loader = fast(DataLoader(Data(), 8))
    for twin in (pickle.loads(pickle.dumps(loader)), type(loader)(Data(Scale(3)), 4)):
        assert [len(list(twin)) for _ in range(2)] == [len(twin)] * 2
        assert reads_of(twin).hit_share == HALF


@pytest.mark.programs
def test_spawned_workers_share_the_store():
    loader = fast(DataLoader(Data(), 8, num_workers=1, multiprocessing_context="spawn"))
    assert [len(list(loader)) for _ in range(2)] == [6, 6] and reads_of(loader).hit_share == HALF


@pytest.mark.programs
def test_run_tunes_saves_and_applies(tmp_path):
    script = """
        import time, torch
        from torch.utils.data import DataLoader
        from kit import Slow

        loader = DataLoader(Slow(800), 8, shuffle=True)
        for epoch in range(3):
            print(sum(time.sleep(0.005) or rows.sum().item() for rows, _ in loader))
        from autotune.launcher.hook import _known
        tuners = _known.here().tuners.values()
        print(*(round(tuner.shortcuts.reads.hit_share, 2) for tuner in tuners))
    """
    write(tmp_path / "train.py", script)
    tuned = cli("run", "--space", "fast", "-o", "a.json", "train.py", cwd=tmp_path)
    assert "The cache keeps each sample whole" in tuned.stderr
    applied = cli("run", "--config", "a.json", "train.py", cwd=tmp_path)
    assert applied.stdout.split() == [*tuned.stdout.split()[:3], "0.67"]
    assert "run --config" in cli("export", "a.json", cwd=tmp_path, code=2).stderr


def test_the_log_does_not_give_a_filling_caches_speed_for_a_full_ones(capsys):
    loader = adaptive(
        make_loader(num_workers=1),
        space={"sample_cache": True, "prefetch_factor": 2, "num_workers": 1},
    )
    said = []
    for _ in range(3):
        assert len(list(loader)) == 20
        said.append([line for line in capsys.readouterr().err.splitlines() if "settled" in line])
    first, later = said[0], said[1] + said[2]
    assert first and all(line.endswith("while the cache fills") for line in first)
    assert later and not any("fills" in line for line in later)


def test_a_profiler_may_wrap_torchs_worker_loop(monkeypatch):
    module = torch.utils.data._utils.worker
    usual = module._worker_loop
    monkeypatch.setattr(module, "_worker_loop", lambda *given, **named: usual(*given, **named))
    loader = adaptive(DataLoader(Data(read=read), 4, num_workers=2), space="fast")
    for _ in range(2):
        assert torch.cat([labels for _, labels in loader]).tolist() == list(range(48))
    assert not loader._autotune_tuner.why_untuned and loader._autotune_tuner.shortcuts.hit_share


@pytest.mark.slow
@pytest.mark.parametrize(("changes", "passes"), [(False, 6), (True, 2), (True, 6)])
def test_the_report_says_that_workers_are_kept_only_where_they_are(changes, passes, tmp_path):
    script = f"""
        import time, torch
        class Data:
            scale = 0
            def __len__(self): return 40
            def __getitem__(self, index): return time.sleep(0.005) or index * self.scale
        loader = torch.utils.data.DataLoader(Data(), 2, num_workers=2)
        for epoch in range({passes}):
            loader.dataset.scale += {changes}
            for batch in loader: time.sleep(0.002)
    """
    space = "--set", "reuse_workers=auto", "--set", "num_workers=2"
    done = cli("run", *space, write(tmp_path / "train.py", script))
    assert ("Workers are kept" in " ".join((done.stdout + done.stderr).split())) != changes


@pytest.mark.slow
def test_a_sweep_does_not_pile_up_datasets_and_workers(tmp_path):
    script = """
        import gc, time, torch
        class Data:
            def __len__(self): return 48
            def __getitem__(self, index): return time.sleep(0.005) or index
        def trial(size, epochs):
            loader = torch.utils.data.DataLoader(Data(), size, num_workers=2)
            assert [len(torch.cat(list(loader))) for _ in range(epochs)] == [48] * epochs
        for size, epochs in ((2, 4), (12, 1), (3, 4), (12, 3), (2, 2), (4, 2)):
            trial(size, epochs)
        gc.collect()
        print(sum(type(one) is Data for one in gc.get_objects()))
    """
    done = cli("run", "--space", "fast", write(tmp_path / "train.py", script))
    assert done.stdout.split() == ["1"] and "going back" not in done.stderr
