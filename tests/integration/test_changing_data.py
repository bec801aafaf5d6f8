"""No batch is stale or repeated: what cannot be checked is not cached or moved."""

import ctypes
import http.server
import os
import random
import sqlite3
import tempfile
import threading
import time
import urllib.request
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from fast_kit import ALL, HALF, Data, as_stock, decode, epochs
from PIL import Image
from torch.utils.data import DataLoader, get_worker_info

import autotune
from kit import QUICK_LIVE, Rows, Slow, adaptive, cli, codes, python, slow, tune, write

pytestmark = pytest.mark.slow

SPACES = pytest.mark.parametrize("space", ["default", "fast"])
WORKERS = pytest.mark.parametrize("num_workers", [0, 2])


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def settle():
    """A file is trusted once the clock has ticked."""
    time.sleep(0.05)


def in_a_worker():
    return get_worker_info() is not None


def with_a_placeholder(index):
    try:
        return int(Path(str(index)).read_text())
    except OSError:
        return -1


READS = {
    "it opens": with_a_placeholder,
    "it asks": lambda index: os.path.getsize(str(index)) if os.path.exists(str(index)) else -1,
    "it lists": lambda index: str(index) in os.listdir() and with_a_placeholder(index),
}
CHANGES = {
    "rewritten": lambda: Path("40").write_text("700"),
    "gone": lambda: os.remove("40"),
    "renamed over": lambda: os.replace(write(Path("new"), "700"), "40"),
    "appeared": lambda: Path("41").write_text("700"),
}


def labels():
    for index in range(48):
        Path(str(index)).write_text(str(index))
    os.remove("41")


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_cached_sample_knows_its_files(read, change):
    def between(epoch, dataset):
        {0: labels, 2: change}.get(epoch, int)()
        settle()

    reads = as_stock(lambda: Data(read=lambda i: decode(read(i))), between, count=4, shuffle=False)
    assert reads.hit_share >= 0.45


def test_a_file_that_is_rewritten_at_once_with_its_time_put_back():
    def during(epoch, number, dataset):
        before = os.stat("40")
        Path("40").write_text(f"{epoch}{number}")
        os.utime("40", ns=(before.st_atime_ns, before.st_mtime_ns))

    make = lambda: labels() or Data(read=lambda index: decode(with_a_placeholder(index)))  # noqa: E731
    as_stock(make, during=during, shuffle=False)


def test_a_read_that_met_an_error_is_not_cached():
    def read(index):
        try:
            return decode(index) * (1 / (index != 40 or not hasattr(time, "is_late")))
        except ZeroDivisionError:
            return torch.zeros(8)

    def between(epoch, dataset):
        vars(time).pop("is_late", None) if epoch else vars(time).update(is_late=True)

    assert as_stock(lambda: Data(read=read), between, shuffle=False).hit_share > 0.6


@WORKERS
@pytest.mark.parametrize("kept", ["a connection", "its content"])
def test_a_file_that_only_the_first_read_opens(kept, num_workers):
    class Lazy(Data):
        held = None

        def __getitem__(self, index):
            if self.held is None:
                self.held = sqlite3.connect("db") if kept == "a connection" else np.load("a.npy")
            if kept == "its content":
                return decode(index) + float(self.held[index])
            return decode(index) + self.held.execute("select x + ? from t", [0]).fetchone()[0] * (
                index == 40
            )

    def between(epoch, dataset):
        if epoch % 2 == 0:
            np.save("a.npy", np.arange(48) // 40 * epoch)
            with sqlite3.connect("db") as database:
                database.executescript(
                    f"drop table if exists t; create table t as select {epoch} x"
                )
            database.close()
            settle()

    assert as_stock(Lazy, between, count=4, shuffle=False, num_workers=num_workers).found.cut


def test_a_path_that_is_resolved_follows_its_link_and_not_its_neighbours(tmp_path):
    for version in "12":
        (tmp_path / version).mkdir()
        (tmp_path / version / "level").write_text(version)

    def read(index):
        return decode(index) * int((tmp_path / "latest" / "level").resolve().read_text())

    def between(epoch, dataset):
        os.utime(tmp_path)
        if epoch % 2 == 0:
            (tmp_path / "latest").unlink(missing_ok=True)
            (tmp_path / "latest").symlink_to("2" if epoch else "1")
        settle()

    assert as_stock(lambda: Data(read=read), between, count=4).hit_share == HALF


def through_c(index):
    libc = ctypes.CDLL(None)
    descriptor, byte = libc.open(str(index).encode(), os.O_RDONLY), ctypes.create_string_buffer(1)
    libc.read(descriptor, byte, 1), libc.close(descriptor)
    return int(byte.value)


@pytest.fixture
def server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n7")

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever).start()
        yield f"http://127.0.0.1:{running.server_address[1]}"
        running.shutdown()


@pytest.mark.parametrize("source", ["the network", "C", "C beside Python"])
def test_what_cannot_be_checked_is_cached_only_on_the_users_word(source, server):
    def read(index):
        if source == "the network":
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            return decode(int(opener.open(server).read()))
        return decode(through_c(index % 40) + (source != "C" and with_a_placeholder(index % 40)))

    labels(), settle()
    assert "--static-data" in as_stock(lambda: Data(read=read), count=2).why_off
    trusting = {"sample_cache": True, "static_data": True}
    assert as_stock(lambda: Data(read=read), knobs=trusting, count=2).hit_share == HALF


def test_static_data_is_kept_in_the_config():
    space = {"num_workers": 0, "sample_cache": True}
    tune(DataLoader(Slow(), 8), space=space, static_data=True).config.save("loader.json")
    assert (
        autotune.load("loader.json").static_data
        and '"version": 3' in Path("loader.json").read_text()
    )


def test_a_cached_photo_keeps_its_class_and_its_tags():
    for index in range(48):
        tags = Image.Exif()
        tags[0x0112] = 6 if index == 40 else 1
        Image.new("RGB", (6, 4)).save(f"{index}.jpg", exif=tags)

    class Photos(Data):
        def load(self, index):
            image = Image.open(f"{index}.jpg")
            return slow(image.load()) and image

        def __getitem__(self, index):
            image = self.load(index)
            return image._getexif()[0x0112] + random.random(), len(image.format + image.filename)

    settle()
    assert as_stock(Photos).hit_share > 0.6


@pytest.mark.parametrize("megabytes", [6, 200])
def test_a_rare_write_to_a_large_value_in_a_worker(megabytes):
    def make():
        table = np.zeros(megabytes * 2**20, "B")

        def read(index):
            if index == 40:
                table.put(0, 1)
            return decode(index) + decode(0) + int(table.take(0))

        return Data(read=read)

    assert as_stock(make, num_workers=1).why_off


def test_a_rare_write_on_a_thread_is_not_made_twice():
    class Doubling(Data):
        scale = 1

        def __getitem__(self, index):
            if index == 40:
                self.scale = 2 * self.scale
            return decode(index) * self.scale

    reads = as_stock(Doubling, knobs={"read_threads": 4}, count=1, shuffle=False, num_workers=1)
    assert reads.found.threads


def test_a_read_that_warns_is_not_skipped():
    def read(index):
        if index == 40:
            warnings.warn("an odd sample", stacklevel=1)
        return decode(index)

    with pytest.warns(UserWarning, match="an odd sample") as caught:
        assert as_stock(lambda: Data(read=read), shuffle=False).hit_share > 0.6
    assert sum("odd" in str(one.message) for one in caught) == 6


def test_a_rare_print_is_never_skipped_or_doubled(capsys):
    def read(index):
        if index == 40:
            print("damaged")
        return decode(index)

    assert as_stock(lambda: Data(read=read), knobs=ALL, shuffle=False).hit_share > 0.6
    assert capsys.readouterr().out == "damaged\n" * 6


@SPACES
@pytest.mark.parametrize("read", [with_a_placeholder, through_c])
def test_a_file_that_changes_after_a_worker_has_read_it(read, space):
    for index in range(240):
        Path(str(index)).write_text("0")
    loader, seen = (
        adaptive(
            DataLoader(Rows(240, lambda i: (slow(read(i), 0.008), in_a_worker())), 4), space=space
        ),
        [],
    )
    for number, (values, _) in enumerate(loader):
        seen += values.tolist()
        if number == 40:
            time.sleep(0.2)
            Path("165").write_text("7")
    assert seen == [7 * (index == 165) for index in range(240)] and _.all()


def test_state_that_cannot_be_checked_keeps_the_loader_on_its_side(capsys):
    table = np.zeros(2**26, "B")
    loader = adaptive(
        DataLoader(Rows(120, lambda i: slow(table.take(i) + in_a_worker(), 0.005)), 4)
    )
    assert not torch.cat(list(loader)).any()
    assert "unchecked-state: Workers could miss" in (said := capsys.readouterr().err)
    assert "checking table" in said and "self.table[key]" in said


@SPACES
def test_large_tables_that_reads_only_index_keep_the_gain(space):
    pixels, files = np.zeros((50_000, 3072), "B"), [("a.jpg", 0)] * 1_300_000
    data = Rows(240, lambda i: slow(int(pixels[7 * i][9] + files[i][1]), 0.008))
    loader = adaptive(
        DataLoader(data, 4, collate_fn=lambda rows: (sum(rows), in_a_worker())), space=space
    )
    assert list(loader)[-1][1]
    pixels[700, 9] = 1
    assert sum(total for total, _ in loader) == 1
    assert space == "default" or autotune.metrics(loader)["loader/cache_hits"] > 0.3


def test_added_workers_repeat_no_number_of_libc():
    rand = ctypes.CDLL(None).rand
    loader = adaptive(
        DataLoader(
            Rows(240, lambda i: (slow(i % 100 > 90 and rand(), 0.008) + 0, in_a_worker())), 4
        )
    )
    batches = [batch for _ in range(3) for batch in loader]
    drawn = [value for values, _ in batches for value in values.tolist() if value]
    assert len(set(drawn)) == len(drawn) == 54 and batches[-1][1].all()


def saving(first):
    def read(index):
        if index not in range(first, first + 40):
            return slow(2)
        if not os.path.exists(f"{index}.bin"):
            with open(f"{index}.bin", "wb", buffering=0) as file:
                file.write(b"a"), file.write(slow(b"b", 0.02))
        return slow(len(Path(f"{index}.bin").read_bytes()))

    return DataLoader(Rows(200, read), 4)


@pytest.mark.parametrize("first", [0, 120], ids=["every read", "later reads"])
def test_reads_that_save_their_results_leave_no_torn_file(first, capsys):
    result = tune(saving(first))
    assert first or ("writes-files" in codes(result) and not result.config.num_workers)
    assert {file.stat().st_size for file in Path().iterdir()} <= {2}
    for file in Path().iterdir():
        file.unlink()
    assert torch.cat(list(adaptive(saving(first)))).tolist() == [2] * 200
    assert "a read writes to" in capsys.readouterr().err


def noisy(every):
    def read(index):
        noise = torch.rand(()).item() + random.random() if index % every == every - 1 else 0.0
        return slow(index + noise, 0.004)

    return Rows(240, read)


@SPACES
@WORKERS
@pytest.mark.parametrize("every", [1, 151], ids=["always", "rarely"])
def test_exact_gives_the_plain_draws(every, num_workers, space):
    expected = epochs(DataLoader(noisy(every), 4, num_workers=num_workers))
    loader = adaptive(DataLoader(noisy(every), 4, num_workers=num_workers), space=space, exact=True)
    torch.testing.assert_close(epochs(loader), expected, rtol=0, atol=0)


@pytest.mark.parametrize("given", [0, 1])
def test_exact_changes_the_count_where_reads_draw_nothing(given):
    data = Rows(240, lambda index: slow(index, 0.008))
    loader = adaptive(DataLoader(data, 4, num_workers=given), exact=True)
    assert [torch.cat(list(loader)).tolist() for _ in range(2)] == [list(range(240))] * 2
    assert autotune.metrics(loader)["loader/workers"] > given


def test_a_loader_whose_count_is_kept_keeps_its_draws():
    expected = epochs(DataLoader(noisy(1), 4, num_workers=2), count=2)
    loader = adaptive(DataLoader(noisy(1), 4, num_workers=2), space={"num_workers": "keep"})
    torch.testing.assert_close(epochs(loader, count=2), expected, rtol=0, atol=0)


def test_a_worker_that_is_killed_as_it_sends_a_batch_loses_nothing(capsys):
    def collate(rows):
        if in_a_worker() and rows[0] == 160:
            threading.Timer(0.5, os.kill, (os.getpid(), 9)).start()
        return rows[0], bytes(2**20)

    # One choice and no rounds, so that the same workers run from long before that batch.
    seen, plain = [], DataLoader(Rows(240, lambda i: slow(i, 0.008)), 4, collate_fn=collate)
    steady = replace(QUICK_LIVE, confirm_cost=0, confirm_savings=0, drift_seconds=1e9)
    for first, _ in adaptive(plain, space={"num_workers": 2, "prefetch_factor": 2}, _policy=steady):
        seen.append(slow(first, 1.5 * (first == 152)))
    assert seen == list(range(0, 240, 4)) and "going back" in capsys.readouterr().err


GROWN = """
    import sys, time, torch
    from kit import Rows, slow

    class Records(Rows):
        pass

    level = 0
    data = Rows(320, lambda index: slow(index + level, 0.008))
    for number, batch in enumerate(torch.utils.data.DataLoader(data, 4)):
        print(batch.tolist())
        level += 1000 * (number == 50)
    in_workers = Records(40, lambda index: torch.utils.data.get_worker_info() is not None)
    print(any(batch.any() for batch in torch.utils.data.DataLoader(in_workers, 4, True)))
"""


@pytest.mark.programs
def test_a_config_meets_a_script_that_has_grown():
    tuned_for = {"dataset": "Rows", "dataset_length": 100}
    autotune.LoaderConfig(num_workers=2, tuned_for=tuned_for).save("loader.json")
    done = cli("run", "--config", "loader.json", write(Path("train.py"), GROWN))
    assert done.stdout == python("train.py").stdout
    for words in ("Rows gets 2 workers", "length was 100", "changes level", "tuned for Records"):
        assert words in done.stderr


SEEDED_FIRST = """
    import random, sys, torch, numpy
    random.seed(0), numpy.random.seed(0), torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(range(64), 8, shuffle=True)
    if "adaptive" in sys.argv:
        import autotune
        loader = autotune.adaptive(loader, space="fast", exact=True)
    if "tune" in sys.argv:
        import autotune
        autotune.tune(loader, space={"num_workers": 0}, progress=False)
    print([batch.tolist() for batch in loader])
    if "tune" not in sys.argv:
        import rich.style  # which draws as it is imported
    print(random.random(), numpy.random.rand(), torch.rand(1))
"""


@pytest.mark.programs
def test_our_imports_leave_the_generators_alone():
    write(Path("job.py"), SEEDED_FIRST)
    plain = python("job.py").stdout
    assert cli("run", "--exact", "job.py").stdout == python("job.py", "adaptive").stdout == plain
    assert f"\n{random.Random(0).random()} " in python("job.py", "tune").stdout


def byte_of(index):
    with open("labels", "rb") as file:
        return slow(file.read()[index])


@WORKERS
def test_a_cache_misses_what_the_script_writes_through_a_map(num_workers):
    def make():
        make.labels = np.memmap("labels", "uint8", "w+", shape=48)
        make.labels[:] = 0
        settle()
        return Data(read=byte_of)

    def relabel(epoch, dataset):
        make.labels[20 + epoch] = 1

    as_stock(make, relabel, num_workers=num_workers)


def test_added_workers_do_not_read_ahead_of_writes_through_a_map():
    labels = np.memmap("labels", "uint8", "w+", shape=400)
    for number, batch in enumerate(adaptive(DataLoader(Rows(400, byte_of), 4))):
        assert batch.tolist() == [number] * 4
        labels[:] = number + 1


def cached_on_disk(index):
    if Path(str(index)).exists():
        return "from its file"
    with tempfile.NamedTemporaryFile(dir=".", delete=False) as file:
        file.write(b"0")
    os.replace(file.name, str(index))
    return slow("made", 0.002)


def test_a_check_leaves_nothing_in_the_programs_own_cache():
    loader = adaptive(DataLoader(Rows(64, cached_on_disk), 4), exact=True)
    assert next(iter(loader)) == ["made"] * 4
