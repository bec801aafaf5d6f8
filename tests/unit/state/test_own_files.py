"""What this package reads and writes for itself is not taken for the program's data."""

import numpy as np
import pytest

from autotune.fast.calls.store_files import private_store
from autotune.live.run_directory import RunDirectory
from autotune.platform import procfs, system
from autotune.state import file_events


@pytest.mark.skipif(not system.FORKS, reason="the store needs Linux")
def test_a_hit_reads_no_bytes_that_need_an_account():
    store = private_store(2**22)
    before = procfs.bytes_read()
    store.put(1, np.ones(2**16), None, 0)
    assert store.get(1)[0].sum() == 2**16 and procfs.bytes_read() == before


def test_a_report_is_no_change_of_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr(file_events, "_OUR_FOLDERS", (str(tmp_path / "run"),))
    file_events.count_changes()
    before = file_events.changes
    RunDirectory(tmp_path / "run").write("1", "report")
    assert file_events.changes == before
    (tmp_path / "labels.txt").write_text("1")
    assert file_events.changes > before


def test_the_list_of_processes_is_no_data():
    assert not file_events.is_data("/proc") and file_events.is_data("/process")
