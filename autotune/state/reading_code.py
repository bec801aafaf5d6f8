"""The code that reads can run, and what it names."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from types import CodeType

from autotune.loaders.torch_internals import FORWARD_HOOKS
from autotune.platform.bytecode import Words, codes_in, fields_in, words_in

ENTRY_POINTS = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward")
# What Python and libraries call or look at by themselves.
_IMPLIED = ("__getattr__", "__len__", "__contains__", "__str__", "__fspath__", "__array__")
_IMPLIED += ("__missing__", "__enter__", *FORWARD_HOOKS)  # type: ignore[assignment]
CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
# No sample depends on what these name.
_CEREMONIAL = frozenset(
    "__init_subclass__ __del__ __repr__ __dir__ __getstate__ __setstate__ __reduce__ __reduce_ex__"  # noqa: SIM905
    " __copy__ __deepcopy__ __replace__ __setattr__ __delattr__ __setitem__ __delitem__ __eq__"
    " __hash__ __annotate_func__".split()
).union(CONSTRUCTORS)
LONGEST_TEMPLATE = 1000  # characters
ANY_METHOD = "a computed name"  # among the names
# Code that names one of these may use any attribute.
_DYNAMIC = frozenset({"getattr", "vars", "__dict__", "asdict", "astuple", "attrgetter", "deepcopy"})
EVALUATES = frozenset({"eval", "exec"})  # and any global
_DYNAMIC |= EVALUATES
_WORKER_SEEDS = ({"initial_seed"}, {"get_worker_info", "seed"}, {"get_worker_info", "id"})


class ReadingCode:
    """`run` is handed each action whose name the code has come to use."""

    def __init__(self, run: Callable[[Callable[[], None]], None]) -> None:
        self.codes: set[CodeType] = set()
        self.catching: set[CodeType] = set()  # the code that has a handler for errors
        self.names: set[str] = set()
        self.users_names: set[str] = set()  # in the user's part of it
        self.stored: set[str] = set()
        self.carried: set[str] = set()  # see `Words`
        self.passed_on: set[str] = set()  # too
        self.looked_into: set[str] = set()  # too
        self._subscripts: dict[tuple[type, str], int] = {}  # by the class of `self`, else `object`
        self._members: dict[str, set[str]] = defaultdict(set)
        self._run = run
        self._unnamed: dict[str, list[Callable[[], None]]] = defaultdict(list)
        self._unnamed_data: list[str] = []
        self.add_names((*ENTRY_POINTS, *_IMPLIED))

    def add(self, code: CodeType, is_users: bool, owner: type = object) -> Words:
        """`owner` is the class that defines it, if that is known."""
        words = words_in(code)
        self.codes.add(code)
        self.catching.update(codes_in(code) if words.catches else ())
        self.stored |= words.stored
        self.looked_into |= words.looked_into | words.strings
        self.passed_on |= words.passed_on | words.strings
        for kind, found in ((object, words.subscripts), (owner, words.own_subscripts)):
            for name, depth in found.items():
                self._subscripts[kind, name] = min(depth, self._subscripts.get((kind, name), depth))
        for name, member in words.members:
            self._members[name].add(member)
        self.add_names(words.attributes)
        if is_users:
            self.users_names |= words.names
            self.carried |= words.carried
            self.add_names(words.strings)
            self.add_names([ANY_METHOD] * words.computes_names)
            self.add_names(_bare(name, owner) for name in words.bare)
            if words.formats_self:
                self.users_names.add("vars")  # a template may name any attribute
                self.add_names(self._unnamed_data)
            if _DYNAMIC & words.names:
                self._subscripts |= {(object, name): 0 for name in words.strings}
                self.add_names(self._unnamed_data)
        return words

    def use_any_name(self) -> None:
        """For a `getattr` that no code names, as in a partial."""
        self.users_names.add("getattr")
        self.add_names([ANY_METHOD, *self._unnamed_data])

    def add_template(self, text: str) -> None:
        if "{" in text[:LONGEST_TEMPLATE]:
            self.add_names(fields_in(text[:LONGEST_TEMPLATE]))

    def add_names(self, names: Iterable[str]) -> None:
        for name in sorted(names):
            self.names.add(name)
            for action in self._unnamed.pop(name, ()):
                self._run(action)

    def once_named(self, name: str, action: Callable[[], None], is_data: bool = True) -> None:
        if name in self.names or (is_data and self.users_names & _DYNAMIC):
            self._run(action)
        else:
            self._unnamed[name].append(action)
            self._unnamed_data += [name] if is_data else []

    def once_a_method_can_run(self, name: str, is_users: bool, read: Callable[[], None]) -> None:
        is_special = name.startswith("__") and name.endswith("__")
        if is_users and is_special and name not in _CEREMONIAL:
            return self._run(read)
        for word in (name, *[ANY_METHOD] * (is_users and not is_special)):
            self.once_named(word, read, False)

    def once_bare(self, name: str, kind: type, action: Callable[[], None]) -> None:
        """See `Words.bare`. `self` and `cls` count in the methods of that class."""
        for word in {_bare(name, base) for base in kind.__mro__[:-1] or [kind]}:
            self.once_named(word, action, False)

    def close(self) -> None:
        self._unnamed.clear()
        del self._run  # a cycle would keep the dataset alive

    def subscripts_of(self, name: str, holder: type | None, kind: type | None) -> int:
        """How often every use of this name indexes it, before anything else can see it. A use
        that asks for a member which `kind` lacks is of another object."""
        if any(not kind or hasattr(kind, member) for member in self._members.get(name, ())):
            return 0
        owners = holder.__mro__ if holder else {owner for owner, _ in self._subscripts}
        uses = (self._subscripts.get((owner, name)) for owner in owners)
        return min((depth for depth in uses if depth is not None), default=0)

    @property
    def asks_for_a_workers_seed(self) -> bool:
        return any(names <= self.users_names for names in _WORKER_SEEDS)


def _bare(name: str, owner: type) -> str:
    return f"{name} of {id(owner)} itself" if name in ("self", "cls") else f"{name} itself"
