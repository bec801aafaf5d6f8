"""The cache of `tune`, and what loading a config imports."""

from concurrent.futures import ThreadPoolExecutor

from autotune.result import load_run
from kit import FIXTURES, python, slow_loader, tune


def test_loading_imports_neither_torch_nor_optuna():
    check = "assert not {'torch', 'optuna', 'jinja2'} & sys.modules.keys(); print('light')"
    load = f"import sys, autotune; autotune.load({str(FIXTURES / 'config-v1.json')!r})"
    assert python("-c", f"{load}; import autotune.cli; {check}").stdout == "light\n"


def test_the_cache(tmp_path):
    def cached(loader=None, **options):
        return tune(
            loader or slow_loader(), cache=tmp_path / "cache", space={"num_workers": 0}, **options
        )

    first = cached()
    [entry] = (tmp_path / "cache").iterdir()
    assert cached().trials == first.trials and cached().loader.batch_size == 8
    with ThreadPoolExecutor() as pool:  # readers never see half a write
        writes = [pool.submit(first.save, entry) for _ in range(20)]
        assert all(load_run(entry).trials == first.trials for _ in writes)
    for change in ({"cache_key": "other"}, {"memory_limit": "1GiB"}):
        assert cached(**change).trials != first.trials
    assert cached(slow_loader(batch_size=4)).trials != first.trials
    entry.write_text(entry.read_text()[:200])
    assert cached().trials == load_run(entry).trials != first.trials
