"""The validated description of a search space."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    create_model,
    field_validator,
    model_validator,
)

from search_spaces.knobs import KNOBS
from search_spaces.text import (
    MAX_SPACE_BYTES,
    explain,
    parse_limit,
    read_document,
    read_folder,
    unknown_name,
)

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PRESETS = ("default", "fast", "full", "inference", "low-memory")


class Range(BaseModel):
    """Whole numbers from `min` to `max`, both included."""

    model_config = ConfigDict(frozen=True)
    min: int
    max: int


Counts = Literal["auto", "keep"] | tuple[int, ...] | Range
Switch = Literal["auto", "keep"] | tuple[bool, ...]

if TYPE_CHECKING:
    _OneFieldPerKnob = BaseModel
else:
    _OneFieldPerKnob = create_model(
        "_OneFieldPerKnob",
        **{
            name: (Switch if knob.lowest is None else Counts, "auto" if knob.searched else "keep")
            for name, knob in KNOBS.items()
        },
    )


class SearchSpace(_OneFieldPerKnob):
    """Per knob: a value pins it, a list or {min, max} is searched, "auto" derives the range
    from machine and data, and "keep" leaves it as the loader has it."""

    model_config = ConfigDict(frozen=True)

    memory_limit: int | None = None
    sample_cache_dir: str | None = None
    static_data: bool = False
    keep_dir: str | None = None
    keep_limit: int | None = None

    if TYPE_CHECKING:  # the fields come from the knob table

        def __init__(self, **knobs: object) -> None: ...
        def __getattr__(self, knob: str) -> Counts: ...

    @classmethod
    def of(cls, space: object) -> SearchSpace:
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
            return cls.of(read_document(path, tomllib.loads, MAX_SPACE_BYTES))
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    @model_validator(mode="before")
    @classmethod
    def _only_known_knobs(cls, given: object) -> object:
        for name in given if isinstance(given, Mapping) else ():
            if name not in cls.model_fields:
                raise ValueError(unknown_name("knob", name, cls.model_fields))
        return given

    @field_validator(*KNOBS, mode="before")
    @classmethod
    def _read_knob(cls, given: object, info: ValidationInfo) -> object:
        lowest = KNOBS[str(info.field_name)].lowest
        if isinstance(given, str) and given.strip().lower() in ("auto", "keep"):
            return given.strip().lower()
        if lowest is not None and isinstance(given, Mapping | Range):
            return _read_range(dict(given), lowest)
        values = given if isinstance(given, list | tuple | set | range) else [given]
        if not values:
            raise ValueError("the list is empty; give at least one value")
        return tuple(sorted({_read_value(value, lowest) for value in values}))

    @field_validator("memory_limit", "keep_limit", mode="before")
    @classmethod
    def _read_size(cls, given: object) -> int | None:
        return None if given is None else parse_limit(given)

    @field_validator("sample_cache_dir", "keep_dir", mode="before")
    @classmethod
    def _read_folder(cls, given: object) -> object:
        return read_folder(given)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle lacks the knobs of later releases."""
        super().__setstate__({**state, "__dict__": {**vars(type(self)()), **state["__dict__"]}})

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


def _read_value(value: object, lowest: int | None) -> int:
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


def _read_range(bounds: dict[str, object], lowest: int) -> Range:
    for name in bounds.keys() - {"min", "max"}:
        raise ValueError(unknown_name("bound", name, ("min", "max")))
    if "max" not in bounds:
        raise ValueError("a range needs a max")
    low, high = _read_value(bounds.get("min", lowest), lowest), _read_value(bounds["max"], lowest)
    if low > high:
        raise ValueError(f"min {low} is above max {high}; swap them")
    return Range(min=low, max=high)
