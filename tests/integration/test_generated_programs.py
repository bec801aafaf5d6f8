"""Any program prints the same with `adaptive`. For many: PROGRAMS=1000 pytest -n 4 THIS_FILE"""

import multiprocessing
import os

import pytest
from generated import Program

from kit import adaptive

RARE = (209, 251)  # one read writes to its own row of an array, and of a list


@pytest.fixture(autouse=True)
def same_start_method_afterwards():
    yield
    multiprocessing.set_start_method("fork", force=True)


@pytest.mark.parametrize("seed", sorted({*range(int(os.environ.get("PROGRAMS", 16))), *RARE}))
def test_it_prints_the_same(seed, capsys):
    program = Program.from_seed(seed)
    assert program.run(adaptive, seconds=0.003) == program.run(), program
    assert not (program.is_harmless and "not-adapted" in capsys.readouterr().err), program
