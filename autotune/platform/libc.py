"""The generator behind `rand` and `random` of glibc, which extensions and ctypes draw from."""

import ctypes
import functools
import os

from autotune.platform.signal_errors import suppress

_STATE_BYTES = 128
_State = ctypes.c_char * _STATE_BYTES


@functools.cache
def _library() -> ctypes.PyDLL | None:
    version = None
    with suppress(AttributeError, ValueError, OSError):
        version = os.confstr("CS_GNU_LIBC_VERSION")
    if not version:
        return None
    libc = ctypes.PyDLL(None)
    libc.setstate.restype, libc.setstate.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    return libc


_spare = (ctypes.c_int32 * (_STATE_BYTES // 4))(3)  # the first word says which kind it is


def get_state() -> bytes:
    """libc gives the address of its state only as it is handed another."""
    if (libc := _library()) is None:
        return b""
    address = libc.setstate(_spare)
    state = _State.from_address(address).raw
    libc.setstate(address)
    return state


def set_state(state: bytes) -> None:
    if libc := _library():
        address = libc.setstate(_spare)
        ctypes.memmove(address, state, _STATE_BYTES)
        libc.setstate(address)


def seed(value: int) -> None:
    if libc := _library():
        libc.srandom(ctypes.c_uint(value % 2**32))


def seed_48(value: int) -> None:
    """That of `drand48`, whose state is not watched."""
    if libc := _library():
        libc.srand48(ctypes.c_long(value % 2**31))
