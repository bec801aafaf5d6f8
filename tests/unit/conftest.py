import os
import subprocess
import time

import pytest


@pytest.fixture(autouse=True)
def no_process_and_no_waiting(monkeypatch):
    def refuse(*arguments, **options):
        pytest.fail("A test that waits or starts a process belongs in tests/integration.")

    for owner, name in ((os, "fork"), (subprocess.Popen, "__init__"), (time, "sleep")):
        monkeypatch.setattr(owner, name, refuse)
