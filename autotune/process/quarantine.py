"""Cuts a fork off from what it would share with its parent, so that killing it is harmless."""

from autotune.platform.mappings import MappingCopies
from autotune.process.open_files import (
    discard_logs,
    open_files,
    release_locks_and_ports,
    take_own_positions,
)
from autotune.process.stand_ins import StandIns
from autotune.state.file_events import take_no_locks


class Quarantine:
    """Make it before the fork, and before anything that the fork is to share. Call `enter` there.

    A fork that `trains` loads the program's real batches, so it keeps shared memory and logs.
    """

    def __init__(self, trains: bool = False) -> None:
        self.files = open_files()
        self.stand_ins = StandIns(look_alive=not trains)
        self._copies = None if trains else MappingCopies()

    def enter(self) -> None:
        self.stand_ins.install()
        take_own_positions(self.files)
        release_locks_and_ports()
        if self._copies:
            discard_logs(self.files)
            take_no_locks()
            self._copies.install()
