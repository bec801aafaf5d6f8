"""Where CPython and NumPy keep an object's contents, for looks that must take microseconds."""

from __future__ import annotations

import ctypes

import numpy as np

_POINTER = ctypes.sizeof(ctypes.c_void_p)
_ITEMS_OFFSET = list.__basicsize__ - 2 * _POINTER  # in a PyListObject
_HEAP_TYPE = 1 << 9
_MT_BYTES = 625 * 4  # a Mersenne Twister's words and its position


def member_addresses(members: list[object]) -> ctypes.Array[ctypes.c_char]:
    """A view of the list's own array, until it is resized. Taking the members would write to their
    reference counts, and so copy the pages that this process shares with its workers."""
    start = ctypes.c_size_t.from_address(id(members) + _ITEMS_OFFSET).value
    return (ctypes.c_char * (list.__len__(members) * _POINTER)).from_address(start)


def fields_of(value: object, kind: type) -> ctypes.Array[ctypes.c_char]:
    """A view of those of a class that is written in C, for as long as `value` lives."""
    header = object.__basicsize__
    return memory_at(id(value) + header, kind.__basicsize__ - header)


def twister_words(address: int) -> ctypes.Array[ctypes.c_char]:
    return memory_at(address, _MT_BYTES)


def bytes_at(array: np.ndarray) -> ctypes.Array[ctypes.c_char]:
    """Of a contiguous array of any type. For one of objects, these are their addresses."""
    return memory_at(array.ctypes.data, array.nbytes)


def memory_at(address: int, length: int) -> ctypes.Array[ctypes.c_char]:
    return (ctypes.c_char * length).from_address(address)


def has_c_fields(kind: type) -> bool:
    """Whether this class itself is written in C, and gives its objects state of their own."""
    is_python = (
        kind.__flags__ & _HEAP_TYPE
        and (kind.__dictoffset__ or "__slots__" in vars(kind))
        and type(vars(kind).get("__new__")) is not type(len)
    )
    return not is_python and kind.__basicsize__ > object.__basicsize__


def copy_memory(to: int, source: int, length: int) -> None:
    ctypes.memmove(to, source, length)
