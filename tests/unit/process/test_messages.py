"""A child's messages to its supervisor."""

import os

import pytest

from autotune.process.messages import Alive, MessageFile
from autotune.schema.records import Failure
from kit import (
    write,
)


def test_an_error_that_interrupts_a_message_does_not_garble_the_next(tmp_path, monkeypatch):
    def write_then_raise(file, data, write=os.write):
        write(file, data)
        raise RuntimeError("DataLoader worker (pid 1) is killed")

    link = MessageFile(write(tmp_path / "link", ""))
    link.open()
    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(os, "write", write_then_raise)
        link.send(Alive("batch"))
    link.send(Failure("crashed", "why"))
    assert link.receive() == [Alive("batch"), Failure("crashed", "why")]
