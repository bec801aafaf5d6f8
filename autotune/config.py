"""The settings that a job reuses, and their file."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    create_model,
    model_validator,
)

from autotune.errors import TuneError
from autotune.schema import files
from autotune.schema.records import Fingerprint, Run
from autotune.schema.wording import printable
from search_spaces.knobs import KNOBS, LOADER_KNOBS, READ_KNOBS, WORKER_KNOBS, Settings
from search_spaces.text import explain, unknown_name

Loader = TypeVar("Loader")
TRAINING = "train"
_warned: set[str] = set()

if TYPE_CHECKING:
    from autotune.fast.fast_reads import FastReads
    from search_spaces import SearchSpace

    _OneFieldPerKnob = BaseModel
else:
    _OneFieldPerKnob = create_model(
        "_OneFieldPerKnob",
        **{
            name: ((bool if knob.lowest is None else int) | None, Field(None, ge=knob.lowest))
            for name, knob in KNOBS.items()
        },
    )


class LoaderConfig(_OneFieldPerKnob):
    """One field per knob, None where the knob was left to the user."""

    model_config = ConfigDict(frozen=True)

    sample_cache_bytes: int | None = Field(None, gt=0)  # the most that one rank may add to it
    sample_cache_dir: str | None = None
    static_data: bool | None = None  # the user's word that files and remote objects do not change
    keep_dir: str | None = None
    keep_limit: int | None = Field(None, gt=0)
    samples_per_second: float | None = Field(None, gt=0, allow_inf_nan=False, repr=False)
    tuned_for: Fingerprint | None = Field(None, repr=False)

    if TYPE_CHECKING:  # the fields come from the knob table

        def __getattr__(self, knob: str) -> Any: ...

    def __init__(self, **knobs: object) -> None:
        try:
            super().__init__(**knobs)
        except ValidationError as error:
            raise TuneError(f"Invalid config: {explain(error)}") from None

    @model_validator(mode="before")
    @classmethod
    def _only_known_names(cls, given: object) -> object:
        if isinstance(given, Mapping):
            _reject_unknown(given, list(cls.model_fields))
            _reject_unknown(given.get("tuned_for"), [field.name for field in fields(Fingerprint)])
            for name, knob in KNOBS.items():
                if knob.lowest is not None and isinstance(given.get(name), bool):
                    raise ValueError(f"{name} takes a number, not {given[name]}")
        return given

    @model_validator(mode="after")
    def _is_legal(self) -> LoaderConfig:
        for name in WORKER_KNOBS:
            if self.num_workers == 0 and getattr(self, name):
                raise ValueError(f"{name} needs num_workers above 0; remove it, or add workers")
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle lacks the knobs of later releases."""
        super().__setstate__({**state, "__dict__": {**vars(type(self)()), **state["__dict__"]}})

    @property
    def _shortcuts(self) -> dict[str, Any]:
        knobs = {name: value for name in READ_KNOBS if (value := getattr(self, name))}
        return knobs | ({"call_cache": True} if self.keep_dir else {})

    def kwargs(self) -> dict[str, Any]:
        """Arguments for `DataLoader`. `threads` is not one: only `apply` sets it."""
        if self._shortcuts:
            raise TuneError(
                f"This config uses {', '.join(self._shortcuts)}, which a stock DataLoader has no"
                " argument for. Use config.apply(loader), or `autotune run --config FILE`."
            )
        return stock_arguments(self)

    def apply(
        self, loader: Loader, *, on_mismatch: Literal["warn", "error", "ignore"] = "warn"
    ) -> Loader:
        """A new loader with these settings, and everything else as `loader` has it."""
        import torch

        from autotune.loaders.rebuild import rebuild, settings_of
        from autotune.machine.fingerprint import differences, take_fingerprint

        if on_mismatch not in ("warn", "error", "ignore"):
            raise TuneError(unknown_name("on_mismatch", on_mismatch, ("warn", "error", "ignore")))
        rebuilt = rebuild(loader, settings_of(loader).change(**stock_arguments(self)))
        apply_shortcuts(self, rebuilt)
        if self.tuned_for and on_mismatch != "ignore":
            changed = differences(self.tuned_for, take_fingerprint(rebuilt))
            listed = printable("; ".join(changed))
            message = f"This config was tuned for another job: {listed}. Tune again."
            if changed and on_mismatch == "error":
                raise TuneError(message)
            if changed and message not in _warned:
                _warned.add(message)
                warnings.warn(message, stacklevel=2)
        if self.threads:
            torch.set_num_threads(self.threads)
        return rebuilt

    def save(self, path: files.PathLike) -> None:
        """Write a small JSON file for `autotune.load`. Of several ranks, rank 0 writes."""
        save_configs(path, {TRAINING: self})


def stock_arguments(config: LoaderConfig) -> dict[str, Any]:
    arguments = config.model_dump(include=set(LOADER_KNOBS), exclude_none=True)
    if config.num_workers == 0:
        arguments["prefetch_factor"] = None
    return arguments


def space_of(config: LoaderConfig) -> SearchSpace:
    """Pins its shortcuts."""
    from autotune.schema.arguments import parse_space

    options = config.model_dump(
        include={"sample_cache_dir", "static_data", "keep_dir", "keep_limit"}, exclude_none=True
    )
    return parse_space({**config._shortcuts, **options})


def apply_shortcuts(config: LoaderConfig, loader: object, reads: FastReads | None = None) -> None:
    """To the loader itself. `reads` is what tuning has learned of its dataset."""
    if not config._shortcuts:
        return
    from autotune.fast.fast_reads import FastReads
    from autotune.fast.loader import give_shortcuts
    from autotune.fast.options import fast_options_of

    fast_options = fast_options_of(space_of(config))._replace(most_bytes=config.sample_cache_bytes)
    reads = reads or FastReads(fast_options)
    reads.fast_options = fast_options
    give_shortcuts(loader, Settings().change(**config._shortcuts), reads)


def _reject_unknown(given: object, valid: list[str]) -> None:
    for name in given if isinstance(given, Mapping) else ():
        if name not in valid:
            raise ValueError(unknown_name("name", name, valid))


def config_of(run: Run) -> LoaderConfig:
    settings = run.settings
    knobs = {name: getattr(settings, name) for name in run.tuned}
    knobs = {name: value for name, value in knobs.items() if value or name not in READ_KNOBS}
    if run.cache and settings.caches:
        knobs |= {"sample_cache_bytes": run.cache.most_bytes, "sample_cache_dir": run.cache.folder}
    knobs |= dict.fromkeys(run.also_on, True) | ({"keep_dir": run.keep_dir} if run.keep_dir else {})
    if run.static_data:
        knobs["static_data"] = True
    if run.given.persistent_workers and settings.num_workers == 0:
        knobs["persistent_workers"] = False
    speed = float(f"{run.recommended.samples_per_second:.4g}")
    return LoaderConfig(**knobs, samples_per_second=speed, tuned_for=run.fingerprint)


def save_configs(path: files.PathLike, configs: Mapping[str, LoaderConfig]) -> None:
    """Write named configs. The first is the training loader's."""
    from autotune.machine.ranks import is_lead_rank

    loaders = {name: _saved(config) for name, config in configs.items()}
    if is_lead_rank():
        body = {"default": next(iter(loaders)), "loaders": loaders}
        files.write_text(
            path,
            files.to_json(
                files.CONFIG_FORMAT, body, [name for saved in loaders.values() for name in saved]
            ),
        )


def _saved(config: LoaderConfig) -> dict[str, object]:
    unused = set(READ_KNOBS) - config._shortcuts.keys()
    unused |= (
        set()
        if config.sample_cache or config.call_cache
        else {"sample_cache_bytes", "sample_cache_dir"}
    )
    return config.model_dump(mode="json", exclude_none=True, exclude=unused)


def load_configs(path: files.PathLike) -> dict[str, LoaderConfig]:
    """Every config in a file, the training loader's first."""
    kind, body = files.read_json(path)
    if kind == files.RUN_FORMAT:
        return {TRAINING: config_of(parse_run(path, body))}
    try:
        _reject_unknown(body, ["default", "loaders"])
        configs = TypeAdapter(dict[str, LoaderConfig]).validate_python(body.get("loaders", {}))
    except ValidationError as error:
        raise TuneError(f"{path}: {explain(error)}") from None
    except (ValueError, TuneError) as error:
        raise TuneError(f"{path}: {error}") from None
    if not configs:
        raise TuneError(f'{path} holds no config under "loaders". Tune again.')
    default = str(body.get("default", next(iter(configs))))
    if default not in configs:
        raise TuneError(f"{path}: {unknown_name('default loader', default, configs)}")
    return {default: configs[default], **configs}


def parse_run(path: files.PathLike, body: dict[str, object]) -> Run:
    try:
        run = TypeAdapter(Run).validate_python(body.get("run"))
        config_of(run)
    except ValidationError as error:
        raise TuneError(f"{path} is damaged: {explain(error)}") from None
    except TuneError as error:
        raise TuneError(f"{path} is damaged: {error}") from None
    except AttributeError as error:
        raise TuneError(f"{path} is damaged: {error.name!r} is not a knob") from None
    return run


def load(path: files.PathLike, name: str | None = None) -> LoaderConfig:
    """Read a saved config: the training loader's, unless `name` picks another in the file."""
    configs = load_configs(path)
    if name is None:
        return next(iter(configs.values()))
    if name not in configs:
        raise TuneError(f"{path}: {unknown_name('loader', name, configs)}")
    return configs[name]
