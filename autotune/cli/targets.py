"""Finding the user's objects from the command line: `file.py:name`, `module:name(...)`."""

import ast
import functools
import importlib
import importlib.util
import multiprocessing
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from autotune.errors import TuneError, user_traceback
from autotune.platform import system
from search_spaces.text import unknown_name

_TARGET = re.compile(r"(?P<where>.+?):(?P<name>[^\W\d][\w.]*)(?P<call>\(.*\))?", re.DOTALL)


def resolve(target: str | None) -> Any:
    if target is None:
        return None
    arguments, sys.argv[1:] = sys.argv[1:], []  # a script may parse its own as it is imported
    try:
        value = _find(target)
    finally:
        sys.argv[1:] = arguments
    if value is None:
        raise TuneError(f"{target} is None. If it calls a function, does that return its result?")
    return value


def _find(target: str) -> object:
    found = _TARGET.fullmatch(target.strip())
    if not found:
        raise TuneError(
            f"{target!r} is not a target. Write file.py:name or package.module:name, and"
            " name(...) to call it."
        )
    where = found["where"]
    _preload_as_a_script_would()
    arguments = _literal_arguments(found["call"], target) if found["call"] else None
    value: Any = _users_code(f"Importing {where}", lambda: _import(where))
    for name in found["name"].split("."):
        if not hasattr(value, name):
            public = [other for other in dir(value) if not other.startswith("_")]
            raise TuneError(f"{where}: {unknown_name('name', name, public)}")
        value = getattr(value, name)
    if arguments is None:
        return value
    return _users_code(f"Calling {target}", lambda: value(*arguments[0], **arguments[1]))


@functools.cache  # once: a target may choose for itself
def _preload_as_a_script_would() -> None:
    """From Python 3.14.1 a fork server imports the script, and so torch, once for all workers.
    Here the script is this command, which does not."""
    if system.FORK_SERVER_IMPORTS_THE_SCRIPT:
        multiprocessing.set_forkserver_preload(["torch"])


def _literal_arguments(call: str, target: str) -> tuple[list[object], dict[str, object]]:
    try:
        tree = ast.parse(f"f{call}", mode="eval").body
        if not (isinstance(tree, ast.Call) and isinstance(tree.func, ast.Name)):
            raise ValueError
        named = {keyword.arg or "": ast.literal_eval(keyword.value) for keyword in tree.keywords}
        return [ast.literal_eval(argument) for argument in tree.args], named
    except (SyntaxError, ValueError, TypeError, AttributeError):
        raise TuneError(f"The arguments in {target} must be literals, like 'data' or 32.") from None


def _users_code(doing: str, function: Callable[[], object]) -> object:
    try:
        return function()
    except TuneError:
        raise
    except SystemExit as error:
        raise TuneError(
            f"{doing} ended the program (exit status {error.code}). Put the script's own work under"
            ' `if __name__ == "__main__":`, or tune it as it is with `autotune run`.'
        ) from None
    except Exception as error:
        raise TuneError(f"{doing} failed:\n{user_traceback(error)}") from None


def _import(where: str) -> ModuleType:
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    if not where.endswith(".py") and "/" not in where and os.sep not in where:
        return importlib.import_module(where)
    path = Path(where).expanduser().resolve()
    if not path.is_file() or path.suffix != ".py":
        raise TuneError(f"There is no Python file {where}.")
    for name in (path.stem, f"{path.stem}_{abs(hash(path))}"):
        if name not in sys.modules:
            break
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
    sys.path.insert(0, str(path.parent))  # for its own imports, and for workers that are spawned
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
