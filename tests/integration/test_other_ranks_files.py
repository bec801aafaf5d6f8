"""A file that another rank writes through memory keeps its times."""

import os

from kit import python, write


def test_it_is_not_cached_and_other_files_are(tmp_path):
    script = """
        import multiprocessing, os, time
        import numpy as np
        from fast_kit import Data, decode, fast, reads_of
        from torch.utils.data import DataLoader

        def writer(turn):
            level = np.memmap("level", "B", "r+")
            level[0] = 1
            turn.wait(), turn.wait()
            level[0] = 2
            turn.wait()

        def read(index):
            with open("level" if index == 40 else "other", "rb") as file:
                return decode(0)[0] + file.read(1)[0]

        def trainer(turn):
            turn.wait()
            time.sleep(0.05)
            loader = fast(DataLoader(Data(read=read), 48))
            print(int(next(iter(loader))[0][40]))
            turn.wait(), turn.wait()
            print(int(next(iter(loader))[0][40]), reads_of(loader).hit_share > 0.4)

        for name in ("level", "other"):
            np.zeros(1, "B").tofile(name)
        os.environ.update(WORLD_SIZE="2", LOCAL_RANK="0")
        context = multiprocessing.get_context("fork")
        turn = context.Barrier(2, timeout=200)
        ranks = [context.Process(target=rank, args=[turn]) for rank in (writer, trainer)]
        [rank.start() for rank in ranks], [rank.join() for rank in ranks]
    """
    prefix = f"import sys; sys.path.append({os.path.dirname(__file__)!r})"
    job = write(tmp_path / "job.py", f"\n        {prefix}{script}")
    assert python(job, cwd=tmp_path).stdout.split() == ["1", "2", "True"]
