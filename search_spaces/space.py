"""The validated description of a search space."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from search_spaces.text import explain, parse_bytes, read_document, unknown_name

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PRESETS = ("default", "full", "inference", "low-memory")
_LOWEST = {"batch_size": 1, "num_workers": 0, "prefetch_factor": 1, "threads": 1}
_SWITCHES = ("pin_memory", "persistent_workers", "in_order")


class Range(BaseModel):
    """Whole numbers from `min` to `max`, both included."""

    model_config = ConfigDict(frozen=True)
    min: int
    max: int


Counts = Literal["auto", "keep"] | tuple[int, ...] | Range
Switch = Literal["auto", "keep"] | tuple[bool, ...]


class SearchSpace(BaseModel):
    """Per knob: a value pins it, a list or {min, max} is searched, "auto" derives the range
    from machine and data, and "keep" leaves it as the loader has it."""

    model_config = ConfigDict(frozen=True)

    batch_size: Counts = "keep"
    num_workers: Counts = "auto"
    prefetch_factor: Counts = "auto"
    pin_memory: Switch = "auto"
    persistent_workers: Switch = "keep"
    in_order: Switch = "keep"
    threads: Counts = "keep"
    memory_limit: int | None = None

    @classmethod
    def of(cls, space: SearchSpace | Mapping[str, Any] | str | os.PathLike | None) -> SearchSpace:
        """From a preset's name, a TOML file or a dict. Raises ValueError with the cause."""
        if isinstance(space, SearchSpace):
            return space
        if space is None or isinstance(space, Mapping):
            try:
                return cls.model_validate(dict(space or {}))
            except ValidationError as error:
                raise ValueError(explain(error)) from None
        if not isinstance(space, str | os.PathLike):
            raise ValueError(f"expected a preset's name, a TOML file or a dict, not {space!r}")
        path = Path(__file__).with_name(f"{space}.toml") if space in PRESETS else Path(space)
        if not path.suffix and not path.exists():
            raise ValueError(unknown_name("preset", space, PRESETS))
        try:
            return cls.of(read_document(path, tomllib.loads))
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    @model_validator(mode="before")
    @classmethod
    def _only_known_knobs(cls, given: Any) -> Any:
        for name in given if isinstance(given, Mapping) else ():
            if name not in cls.model_fields:
                raise ValueError(unknown_name("knob", name, cls.model_fields))
        return given

    @field_validator(*_LOWEST, *_SWITCHES, mode="before")
    @classmethod
    def _read_knob(cls, given: Any, info: ValidationInfo) -> Any:
        lowest = _LOWEST.get(str(info.field_name))
        if isinstance(given, str) and given.strip().lower() in ("auto", "keep"):
            return given.strip().lower()
        if lowest is not None and isinstance(given, Mapping | Range):
            return _read_range(dict(given), lowest)
        values = given if isinstance(given, list | tuple | set | range) else [given]
        if not values:
            raise ValueError("the list is empty; give at least one value")
        return tuple(sorted({_read_value(value, lowest) for value in values}))

    @field_validator("memory_limit", mode="before")
    @classmethod
    def _read_size(cls, given: Any) -> int | None:
        return None if given is None else parse_bytes(given)

    @model_validator(mode="after")
    def _is_possible(self) -> SearchSpace:
        if self.num_workers in ((0,), Range(min=0, max=0)):
            if self.persistent_workers == (True,):
                raise ValueError("persistent_workers=true needs workers; allow num_workers above 0")
            if isinstance(self.prefetch_factor, tuple) and len(self.prefetch_factor) == 1:
                raise ValueError(
                    "a pinned prefetch_factor needs workers; allow num_workers above 0"
                )
        return self


def _read_value(value: Any, lowest: int | None) -> int:
    """A switch where there is no `lowest`, else a count."""
    wanted = "true or false" if lowest is None else f"a whole number from {lowest}"
    problem = ValueError(f'{value!r} is not {wanted}, "auto" or "keep"')
    try:
        parsed: int = TypeAdapter(bool if lowest is None else int).validate_python(value)
    except ValidationError:
        raise problem from None
    if lowest is not None and (parsed < lowest or isinstance(value, bool)):
        raise problem
    return parsed


def _read_range(bounds: dict[str, Any], lowest: int) -> Range:
    for name in bounds.keys() - {"min", "max"}:
        raise ValueError(unknown_name("bound", name, ("min", "max")))
    if "max" not in bounds:
        raise ValueError("a range needs a max")
    low, high = _read_value(bounds.get("min", lowest), lowest), _read_value(bounds["max"], lowest)
    if low > high:
        raise ValueError(f"min {low} is above max {high}; swap them")
    return Range(min=low, max=high)
