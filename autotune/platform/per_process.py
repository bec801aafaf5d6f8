"""State that a fork of the program must not share with its parent."""

import os
from collections.abc import Callable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class PerProcess(Generic[Value]):
    """Each process makes its own on first use. The parent's pipes, buffers and workers would get
    two owners. As an attribute of a class, it stands for the value."""

    def __init__(self, make: Callable[[], Value]) -> None:
        self._make = make
        self._by_pid: dict[int, Value] = {}  # inherited ones stay, so that none is finalised here

    def here(self) -> Value:
        if (pid := os.getpid()) not in self._by_pid:
            self._by_pid.setdefault(pid, self._make())
        return self._by_pid[pid]

    def __get__(self, instance: object, owner: type | None = None) -> Value:
        return self.here()
