"""A config in the vocabulary of the job that will use it."""

import json
import re
import shlex

from autotune.config import LoaderConfig
from autotune.errors import TuneError
from autotune.schema.wording import printable
from search_spaces.knobs import KNOBS


def export(config: LoaderConfig, style: str, prefix: str | None) -> tuple[str, list[str]]:
    """The text, and the knobs that this style has no word for."""
    arguments = config.kwargs()
    given = config.model_dump(include=set(KNOBS), exclude_none=True)
    if style == "python":
        listed = ", ".join(f"{name}={value}" for name, value in arguments.items())
        text = "\n".join([f"loader_kwargs = dict({listed})", *statements(config)])
        return text, [name for name in given if name not in arguments and not KNOBS[name].statement]
    if style == "hf":
        flags = {name: flag for name in given if (flag := KNOBS[name].trainer_flag)}
        words = {name: f"--{flag} {given[name]}" for name, flag in flags.items()}
    elif style == "hydra":
        group = "data" if prefix is None else prefix.rstrip(".")
        keys = {name: f"{group}.{name}".lstrip(".") for name in arguments}
        words = {
            name: shlex.quote(printable(f"++{key}={json.dumps(arguments[name])}"))
            for name, key in keys.items()
        }
    else:
        if prefix and not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", prefix):
            raise TuneError(
                f"--prefix {prefix!r} cannot start a variable's name. Use letters, digits and _."
            )
        keys = {name: KNOBS[name].variable or f"{prefix or ''}{name.upper()}" for name in given}
        words = {name: f"export {key}={json.dumps(given[name])}" for name, key in keys.items()}
    text = ("\n" if style == "env" else " ").join(words.values())
    return text, [name for name in given if name not in words]


def statements(config: LoaderConfig) -> list[str]:
    """Python for the knobs that are no DataLoader arguments."""
    values = ((knob.statement, getattr(config, name)) for name, knob in KNOBS.items())
    return [statement.format(value) for statement, value in values if statement and value]
