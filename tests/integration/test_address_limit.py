"""Under `ulimit -v`, the knobs of `fast` leave the program its addresses."""

import pytest

from kit import python, write

SCRIPT = """
    import resource, numpy as np, psutil, torch, kit
    from autotune.engine.passes import Passes
    from autotune.fast.calls.store_files import private_store
    from autotune.fast.store import SampleStore
    from autotune.schema.records import Settings

    torch.set_num_threads(1)
    before = psutil.Process().memory_info().vms
    resource.setrlimit(resource.RLIMIT_AS, (before + 3 * 2**30, resource.RLIM_INFINITY))

    samples, calls = SampleStore.open("a", 10, 2**31), private_store(2**31)
    samples.put([(3, 0, [b"a" * 2**20])])
    calls.put(7, np.arange(2**17), None, 0)
    assert samples.get(3, 0) == b"a" * 2**20 and (calls.get(7)[0] == np.arange(2**17)).all()

    rows = kit.Rows(64, lambda index: torch.full((2**16,), index))
    loader, settings = kit.DataLoader(rows, 4, num_workers=2), Settings(shared_slots=True)
    batches = list(Passes().open(loader, settings, [], iter))
    assert torch.cat(batches)[:, 0].tolist() == list(range(64))
    print(np.empty(2**31, np.uint8).size)
"""


@pytest.mark.programs
def test_the_stores_and_the_slots_map_nothing_large(tmp_path):
    write(tmp_path / "job.py", SCRIPT)
    assert python("job.py", cwd=tmp_path).stdout.split() == [str(2**31)]
