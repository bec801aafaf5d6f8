"""Forking without side effects in the program."""

import gc
import os
import re
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import cast

from autotune.platform import procfs, system
from autotune.platform.threads import turn_to_fork
from autotune.process.isolation import handled_signals

# Unless this is set, Hugging Face's tokenizers warn in every fork that they lose their threads.
TOKENIZERS = "TOKENIZERS_PARALLELISM"
SILENCED = "AUTOTUNE_SET_TOKENIZERS_PARALLELISM"
_NO_WORD_OF_THREADS = ("ignore", re.compile(r".*\bfork", re.IGNORECASE), Warning, None, 0)


@contextmanager
def quiet_fork() -> Iterator[set[int]]:
    """Around a fork. Until the fork has dropped the program's handlers and garbage, it gets no
    signal and collects nothing. Yields the signal mask that it must then set."""
    with turn_to_fork(), _quiet() as mask:  # in this order, or two threads undo each other's work
        yield mask


@contextmanager
def _quiet() -> Iterator[set[int]]:
    parent, collects = os.getpid(), gc.isenabled()
    silences = "tokenizers" in sys.modules and TOKENIZERS not in os.environ
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, handled_signals())
    # Through the module's functions, a change of filters shows each once-only warning again.
    filters = cast(list[object], warnings.filters)
    filters.insert(0, _NO_WORD_OF_THREADS)
    try:
        gc.disable()
        if silences:
            os.environ.update({TOKENIZERS: "false", SILENCED: "1"})
        yield set(mask)
    finally:
        with suppress(ValueError):  # another thread has reset them
            filters.remove(_NO_WORD_OF_THREADS)
        if os.getpid() == parent:
            if silences:
                del os.environ[TOKENIZERS], os.environ[SILENCED]
            if collects:
                gc.enable()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def forget_garbage() -> None:
    """In the fork: collecting the program's garbage would run its finalisers."""
    gc.freeze()
    gc.enable()


def _tokenizers_start_threads() -> bool:
    """Its newer releases turn them off without a word."""
    tokenizers = sys.modules["tokenizers"]
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(2)  # should it wait for them instead
    tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a")).encode_batch(["a", "a"])
    return procfs.thread_count() > 1


def warning_at_fork(uses_tokenizers: bool) -> str:
    """What a library says when this process forks. For a child, whose stderr is a file."""
    if not system.FORKS:
        return ""
    silenced = os.environ.pop(TOKENIZERS) if SILENCED in os.environ else None
    start = os.fstat(2).st_size
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "This process .* is multi-threaded")
        if not (pid := os.fork()):
            try:
                if silenced and uses_tokenizers and not _tokenizers_start_threads():
                    os.write(
                        2, b"tokenizers used its threads before the fork, and turned them off\n"
                    )
            finally:
                os._exit(0)
    os.waitpid(pid, 0)
    if silenced:
        os.environ[TOKENIZERS] = silenced
    with open(procfs.descriptor_path(2), errors="replace") as output:
        output.seek(start)
        lines = [*(str(warning.message) for warning in warned), *output]
    return next((" ".join(line.split()) for line in lines if "fork" in line), "")
