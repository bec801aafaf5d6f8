"""A config in the vocabulary of the job that will use it."""

import json
import re
import shlex
from collections.abc import Mapping

from autotune.config import LoaderConfig
from autotune.errors import TuneError
from autotune.schema.wording import printable
from search_spaces.knobs import KNOBS, Value
from search_spaces.text import unknown_name

# These formats go to a script of the user's, which stops at a name that it does not know.
_USUAL_KNOBS = {
    "hydra": ("batch_size", "num_workers", "pin_memory"),
    "argparse": ("batch_size", "num_workers"),
}
_FLAGS = {"num_workers": "workers"}  # as in PyTorch's examples, torchvision and timm
_IDENTIFIER = r"[A-Za-z_][A-Za-z0-9_]*"
_SPELLINGS = {"python": _IDENTIFIER, "env": _IDENTIFIER}
_ANY_SPELLING = r"-{0,2}[A-Za-z_][A-Za-z0-9_.-]*"

Chosen = Mapping[str, str | None]  # knobs, each with the script's own name for it, if any


def parse_knobs(text: str, style: str) -> Chosen:
    """From "num_workers=jobs,pin_memory". "all" stands for every knob."""
    chosen: dict[str, str | None] = {}
    for entry in text.split(","):
        name, equals, spelling = (part.strip() for part in entry.partition("="))
        name = name.replace("-", "_")
        if name == "all" and not equals:
            chosen = {**dict.fromkeys(KNOBS), **chosen}
            continue
        if name not in KNOBS:
            raise TuneError(f"--knobs: {unknown_name('knob', name, KNOBS)}")
        if equals and not re.fullmatch(_SPELLINGS.get(style, _ANY_SPELLING), spelling):
            raise TuneError(
                f"--knobs: {spelling!r} cannot be a name in this format. Give the one that your"
                f" script uses, as in {name}=my_{name}."
            )
        chosen[name] = spelling or None
    return chosen


def export(
    config: LoaderConfig, style: str, prefix: str | None, chosen: Chosen | None = None
) -> tuple[str, list[str]]:
    """The text, and notes on what it leaves out."""
    arguments = config.kwargs()
    given = config.model_dump(include=set(KNOBS), exclude_none=True)
    values = {**arguments, **given} if style in ("python", "hydra") else given
    wanted = dict.fromkeys(_USUAL_KNOBS.get(style, KNOBS)) if chosen is None else chosen
    spelt = {name: wanted.get(name) or _spelling(name, style, prefix) for name in values}
    words = {name: word for name, word in spelt.items() if word and name in wanted}
    if style == "python":
        listed = ", ".join(f"{word}={values[name]}" for name, word in words.items())
        stated = [n for n in given if n in wanted and n not in words and KNOBS[n].statement]
        lines = [(KNOBS[name].statement or "").format(given[name]) for name in stated]
        text = "\n".join([f"loader_kwargs = dict({listed})", *lines])
    else:
        stated = []
        entries = (_entry(word, values[name], style, prefix) for name, word in words.items())
        text = ("\n" if style == "env" else " ").join(filter(None, entries))

    missing = [name for name in values if name not in words and name not in stated]
    notes = []
    if wordless := [n for n in missing if not spelt[n] and (chosen is None or n in chosen)]:
        notes.append(f"This format has no word for {', '.join(wordless)}: set that yourself.")
    if chosen is None and (unusual := [name for name in missing if spelt[name]]):
        listed = ", ".join(f"{name}={values[name]}" for name in unusual)
        notes.append(
            f"Left out, since many scripts lack them: {listed}. If yours takes them, add"
            " --knobs all, or list the ones that it takes."
        )
    if style == "argparse" and (off := [name for name in words if values[name] is False]):
        notes.append(f"No flag is printed for {', '.join(off)}: leave that off in your script.")
    if style in _USUAL_KNOBS and config.tuned_for and (config.tuned_for.ranks or 1) > 1:
        notes.append("Values are for one rank. Multiply any that your script divides among them.")
    return text, notes


def _spelling(name: str, style: str, prefix: str | None) -> str | None:
    """None where the format has no word for this knob."""
    knob = KNOBS[name]
    if style == "hf":
        return knob.trainer_flag
    if style == "env":
        if prefix and not re.fullmatch(_IDENTIFIER, prefix):
            raise TuneError(
                f"--prefix {prefix!r} cannot start a variable's name. Use letters, digits and _."
            )
        return knob.variable or f"{prefix or ''}{name.upper()}"
    if not knob.loader_argument:
        return None
    return _FLAGS.get(name, name.replace("_", "-")) if style == "argparse" else name


def _entry(word: str, value: Value, style: str, prefix: str | None) -> str:
    if style == "env":
        return f"export {word}={json.dumps(value)}"
    if style == "hydra":
        group = "data" if prefix is None else prefix.rstrip(".")
        key = f"{group}.{word}".lstrip(".")
        return shlex.quote(printable(f"++{key}={json.dumps(value)}"))
    flag = word if word.startswith("-") else f"--{word}"
    if style == "argparse" and isinstance(value, bool):  # action="store_true"
        return flag if value else ""
    return f"{flag} {value}"


def statements(config: LoaderConfig) -> list[str]:
    """Python for the knobs that are no DataLoader arguments."""
    values = ((knob.statement, getattr(config, name)) for name, knob in KNOBS.items())
    return [statement.format(value) for statement, value in values if statement and value]
