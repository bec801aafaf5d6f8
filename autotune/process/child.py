"""Starting a function in a child process: a fork on Linux, a new interpreter elsewhere."""

import faulthandler
import io
import multiprocessing
import os
import pickle
import secrets
import signal
import subprocess
import sys
import time
import types
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import cloudpickle
import torch

from autotune.loaders.describe import start_method
from autotune.loaders.torch_internals import raise_on_worker_deaths
from autotune.platform import system
from autotune.process import openmp
from autotune.process.failures import failure_of
from autotune.process.forking import forget_garbage, quiet_fork
from autotune.process.isolation import isolate, leave_parent
from autotune.process.messages import Finished, Message, MessageFile
from autotune.process.quarantine import Quarantine

OUTPUT_BYTES = 4000  # of what a failed child printed, kept for its report

Task = Callable[[MessageFile], object]


class Child:
    def __init__(self, task: Task, scratch: Path) -> None:
        self.messages = MessageFile(scratch / secrets.token_hex(4))
        self.messages.path.touch()
        self.log = self.messages.path.with_suffix(".log")
        self._exit_code: int | None = None
        self.quarantine = Quarantine()
        self._interpreter = None if system.FORKS else _start_interpreter(task, self.messages)
        if self._interpreter:
            self.pid = self._interpreter.pid
        else:
            self.pid = _fork(task, self.messages, self.quarantine)

    def exit_code(self, wait: bool = False) -> int | None:
        if self._interpreter:
            return self._interpreter.wait() if wait else self._interpreter.poll()
        if self._exit_code is None:
            try:
                pid, status = os.waitpid(self.pid, 0 if wait else os.WNOHANG)
                self._exit_code = os.waitstatus_to_exitcode(status) if pid else None
            except ChildProcessError:  # the job ignores SIGCHLD, or reaps for itself
                self._exit_code = 0
        return self._exit_code

    def output(self) -> str:
        """The end of what the child and its workers printed."""
        with suppress(OSError), self.log.open("rb") as file:
            file.seek(max(0, self.log.stat().st_size - OUTPUT_BYTES))
            return file.read().decode(errors="replace").strip()
        return ""

    def discard_files(self) -> None:
        for file in self.messages.scratch.glob(f"{self.messages.path.name}*"):
            with suppress(OSError):
                file.unlink()


def _fork(task: Task, messages: MessageFile, quarantine: Quarantine) -> int:
    is_released = openmp.release_pool()
    with quiet_fork() as mask:
        pid = os.fork()
    if pid:
        return pid
    try:
        forget_garbage()
        quarantine.enter()
        isolate(messages.scratch, messages.path.with_suffix(".log"))
        leave_parent()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask | {signal.SIGINT})
        openmp.enter_fork(is_released)
        _serve(task, messages)
    finally:
        os._exit(1)


def _serve(task: Task, messages: MessageFile) -> NoReturn:
    messages.open()
    faulthandler.enable(sys.stderr)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    try:
        # torch's own handler, and not the job's, is to raise as soon as a worker dies.
        signal.signal(getattr(signal, "SIGCHLD", signal.SIGTERM), signal.SIG_DFL)
        raise_on_worker_deaths()
        outcome: Message = Finished(task(messages))
    except BaseException as error:
        outcome = failure_of(error)
    signal.signal(getattr(signal, "SIGCHLD", signal.SIGTERM), signal.SIG_DFL)
    messages.send(outcome)
    time.sleep(60)  # the parent ends the whole family
    os._exit(0)


class _MainAwarePickler(cloudpickle.Pickler):
    """Notes the classes and functions of the script, which the child's workers find by name."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.from_main: dict[str, object] = {}

    def reducer_override(self, value: object) -> object:
        name = value.__name__ if isinstance(value, type | types.FunctionType) else ""
        if name and getattr(sys.modules["__main__"], name, None) is value:
            self.from_main[name] = value
        return super().reducer_override(value)


def _start_interpreter(task: Task, messages: MessageFile) -> subprocess.Popen[bytes]:
    main = sys.modules["__main__"]
    spec = getattr(main, "__spec__", None)
    setting = {
        "path": sys.path,
        "argv": sys.argv,
        "start_method": start_method(),
        "sharing": torch.multiprocessing.get_sharing_strategy(),
        "threads": torch.get_num_threads(),
        "daemon": multiprocessing.current_process().daemon,
        "main": {
            "__file__": getattr(main, "__file__", None),
            "__spec__": spec and types.SimpleNamespace(name=spec.name),
        },
    }
    payload = io.BytesIO()
    pickle.dump(setting, payload)
    pickler = _MainAwarePickler(payload)
    pickler.dump((task, pickler.from_main))
    messages.path.with_suffix(".task").write_bytes(payload.getbuffer())
    home = str(Path(__file__).parents[2])
    start = f"import sys; sys.path.append({home!r}); import {__name__} as child; child._resume()"
    with messages.path.with_suffix(".log").open("ab") as log:
        command = [sys.executable, "-c", start, str(messages.path)]
        return subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)


def _resume() -> NoReturn:
    """The new interpreter's side. It never runs the script, so the script needs no guard."""
    messages = MessageFile(Path(sys.argv[1]))
    isolate(messages.scratch, messages.path.with_suffix(".log"))
    payload = messages.path.with_suffix(".task").open("rb")
    setting = pickle.load(payload)
    sys.path[:], sys.argv[:] = setting["path"], setting["argv"]
    multiprocessing.set_start_method(setting["start_method"], force=True)
    multiprocessing.current_process().daemon = setting["daemon"]
    torch.multiprocessing.set_sharing_strategy(setting["sharing"])
    torch.set_num_threads(setting["threads"])

    def run(messages: MessageFile) -> object:
        try:
            task, from_main = pickle.load(payload)
        except Exception as error:
            raise pickle.PicklingError(f"the loader cannot be unpickled: {error}") from error
        vars(sys.modules["__main__"]).update(from_main, **setting["main"])
        return task(messages)

    _serve(run, messages)
