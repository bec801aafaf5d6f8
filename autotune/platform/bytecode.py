"""What a function's code names and does, on every Python that is supported."""

from __future__ import annotations

import dis
import functools
import itertools
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import NamedTuple

ANY_DEPTH = 99  # of subscripts, for a use that sees no member at all, such as `len`
ITEM = "[]"  # among the names that are stored to
_SKIPPED = ("EXTENDED_ARG", "NOP", "CACHE", "PRECALL", "KW_NAMES", "NOT_TAKEN", "RESUME")
_NAMED_LOADS = ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF")
_VARIABLES = ("LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF")
_PUSHES = (*_VARIABLES, "LOAD_CONST", "LOAD_SMALL_INT", "PUSH_NULL")
_SHUFFLES = ("COPY", "SWAP", "DUP_", "ROT_", "JUMP", "POP_JUMP", "FOR_ITER", "RETURN", "YIELD")
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE", "RERAISE", "JUMP_FOR", "JUMP_BACK", "JUMP_ABS")
_RECORDING = ("append", "add", "extend", "update")
_OUTLINED = tuple(dis.opmap[op] for op in ("STORE_ATTR", "STORE_GLOBAL", "IMPORT_NAME"))
_IMPORT_FLAGS = 2 if sys.version_info >= (3, 15) else 0  # bits of its argument
_FIELD = re.compile(r"\.(\w+)(?=[^{}]*})")  # as in "{0.root}/{0.name}"
_SAME_AS = {
    "LOAD_COMMON_CONSTANT": "LOAD_CONST",
    "LOAD_METHOD": "LOAD_ATTR",
    "LOAD_NAME": "LOAD_GLOBAL",
    "BINARY_SLICE": "BINARY_SUBSCR",
}


class _Step(NamedTuple):
    op: str
    name: object
    effect: int  # on the height of the stack


@dataclass
class Words:
    """Of a function and the code inside it."""

    globals: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    strings: set[str] = field(default_factory=set)  # that could be names
    dotted: set[tuple[str, str]] = field(default_factory=set)  # as ("cv2", "imread")
    stored: set[str] = field(default_factory=set)  # attributes, and ITEM
    assigned: set[str] = field(default_factory=set)  # globals
    filled: set[str] = field(default_factory=set)  # as the `rows` of `self.rows[key] = value`
    # By name, the fewest subscripts that follow it: 2 for `self.tables[key][row]`.
    subscripts: dict[str, int] = field(default_factory=dict)
    own_subscripts: dict[str, int] = field(default_factory=dict)  # the same for those of `self`
    # In place of those, for another object's attribute: ("data", "copy_") of `weight.data.copy_`.
    members: set[tuple[str, str]] = field(default_factory=set)
    # Names that are used in other ways than to get, set or test for an item.
    passed_on: set[str] = field(default_factory=set)
    looked_into: set[str] = field(default_factory=set)  # and not only added to or counted
    imports: set[str] = field(default_factory=set)  # without the dots of a relative one
    # Names whose own values are used, as in `self(batch)` or `Crop()`, and not only an attribute.
    bare: set[str] = field(default_factory=set)
    loaded: set[str] = field(default_factory=set)  # attributes, other than for a test
    formats_self: bool = False  # as in `self.template.format(self)`
    computes_names: bool = False  # as in `getattr(self, "load_" + kind)`
    # Attributes whose old value may be used: before they are stored to, or once that has failed.
    carried: set[str] = field(default_factory=set)
    catches: bool = False  # errors
    keeps_count: bool = False  # as with `self.errors += 1` or `self.failed.append(index)`

    @property
    def names(self) -> set[str]:
        return self.globals | self.attributes


def _steps(code: CodeType) -> list[_Step]:
    """Each does one thing, under one name in all versions."""
    steps, pending = [], 0
    for one in dis.get_instructions(code):
        effect = dis.stack_effect(one.opcode, one.arg) + pending
        op, pending = _SAME_AS.get(one.opname, one.opname), 0
        if op in _SKIPPED:
            pending = effect
        elif op.count("_FAST") == 2:  # from 3.13, two in one
            for part, name in _uses_of_locals(one):
                steps.append(_Step(part, name, 1 if part == "LOAD_FAST" else -1))
        elif op == "BINARY_OP":
            kinds = {"[]": "BINARY_SUBSCR", "+=": "INPLACE_ADD"}
            steps.append(_Step(kinds.get(one.argrepr, op), None, effect))
        else:
            steps.append(_Step("LOAD_FAST" if "LOAD_FAST" in op else op, one.argval, effect))
    return steps


def _uses_of_locals(one: dis.Instruction) -> list[tuple[str, object]]:
    """In their order. Deleting counts as storing."""
    kinds = re.findall("(LOAD|STORE|DELETE)_FAST", one.opname)
    names = one.argval if len(kinds) == 2 else [one.argval] * len(kinds)
    ops = ["LOAD_FAST" if kind == "LOAD" else "STORE_FAST" for kind in kinds]
    return list(zip(ops, names, strict=True))


def fields_in(template: str) -> list[str]:
    return _FIELD.findall(template)


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from codes_in(constant)


@functools.lru_cache(maxsize=2**16)  # each walk asks in the same order, so all must fit
def words_in(code: CodeType) -> Words:
    words = Words()
    for part in codes_in(code):
        for constant in part.co_consts:  # a tuple holds the names of a call's keywords
            texts = constant if type(constant) is tuple else (constant,)
            words.strings.update(t for t in texts if type(t) is str and t.isidentifier())
        words.strings.update(fields_in(" ".join(c for c in part.co_consts if type(c) is str)))
        steps = _steps(part)
        for place in range(len(steps)):
            _note(words, steps, place)
    words.catches |= "suppress" in words.names
    words.carried |= words.stored & words.loaded if words.catches else set()
    words.carried &= words.stored
    words.computes_names |= bool({"methodcaller", "__getattribute__"} & words.names)
    return words


class Outline(NamedTuple):
    names: set[str]  # globals, attributes, and strings that could be either
    stored: set[str]
    assigned: set[str]
    imports: set[str]


@functools.lru_cache(maxsize=2**16)
def outline_of(code: CodeType) -> Outline:
    """Less than `words_in` tells, in a tenth of the time."""
    found = Outline(set(), set(), set(), set())
    kinds = dict(zip(_OUTLINED, found[1:], strict=True))
    for part in codes_in(code):
        found.names.update(part.co_names, (c for c in part.co_consts if type(c) is str))
        high, instructions = 0, part.co_code
        for op, low in zip(instructions[::2], instructions[1::2], strict=True):
            if op in kinds:
                shift = _IMPORT_FLAGS if op == _OUTLINED[-1] else 0
                kinds[op].add(part.co_names[(high | low) >> shift])
            high = (high | low) << 8 if op == dis.EXTENDED_ARG else 0
    return found


def _note(words: Words, steps: Sequence[_Step], place: int) -> None:
    before, step = steps[place - 1], steps[place]
    after = [*steps[place + 1 : place + 3], _Step("", None, 0), _Step("", None, 0)]
    name = str(step.name) if type(step.name) is str else ""
    if step.op in ("LOAD_GLOBAL", "STORE_GLOBAL"):
        words.globals.add(name)
        words.assigned.update([name] * (step.op == "STORE_GLOBAL"))
    elif step.op.endswith("_ATTR") or step.op.startswith("IMPORT_"):
        words.attributes.add(name)
        if step.op == "LOAD_ATTR" and type(before.name) is str:
            words.dotted.add((before.name, name))
    if step.op == "LOAD_ATTR" and not _is_only_tested(steps, place):
        words.loaded.add(name)
        words.carried.update({name} - words.stored)
    if step.op == "IMPORT_NAME":
        words.imports.add(name)
    if step.op in (*_NAMED_LOADS, "LOAD_FAST") and _is_bare(steps, place):
        words.bare.add(name)
        words.formats_self |= name == "self" and before[:2] == ("LOAD_ATTR", "format")
    if step[:2] == ("LOAD_GLOBAL", "getattr"):
        words.computes_names |= not _has_a_literal_name(steps[place + 1 : place + 12])
    if step.op in ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE"):
        words.stored.add(name or ITEM)
    if step.op in _NAMED_LOADS:
        depth = _subscripts_after(steps, place)
        is_own = step.op == "LOAD_ATTR" and before.name == "self" and before.op != "LOAD_ATTR"
        known = words.own_subscripts if is_own else words.subscripts
        if step.op == after[0].op == "LOAD_ATTR" and not (is_own or depth):
            words.members.add((name, str(after[0].name)))
        else:
            known[name] = min(depth, known.get(name, depth))
        is_stored_into = _is_stored_into(steps, place)
        words.filled.update([name] * (is_stored_into or after[0].name == "setdefault"))
        if not (is_stored_into or _is_tested_for_none(after)):
            words.passed_on.update([] if depth or after[0].name == "setdefault" else [name])
            is_counted = after[0].op == "CONTAINS_OP" or _is_argument_of_len(steps, place)
            words.looked_into.update([] if is_counted or after[0].name == "update" else [name])
    is_handler = step.op == "PUSH_EXC_INFO" and after[0].op != "WITH_EXCEPT_START"
    words.catches |= is_handler or step.op == "SETUP_FINALLY"
    words.keeps_count |= step.op == "INPLACE_ADD" and after[1].op == "STORE_ATTR"
    words.keeps_count |= (
        name == "self" and after[0].op == "LOAD_ATTR" and (after[1].name in _RECORDING)
    )


def _is_only_tested(steps: Sequence[_Step], place: int) -> bool:
    """Or closed, as a cache does with the key and the handle of what it holds."""
    later = steps[place + 1 : place + 17]
    heights = itertools.accumulate(step.effect for step in later)
    test = next((step for step, above in zip(later, heights, strict=True) if above <= 0), later[0])
    test = test if later[0].op.startswith(_PUSHES) else later[0]
    if test.op == "COMPARE_OP":
        return test.name in ("==", "!=")
    return test.op.startswith(("IS_OP", "POP_JUMP", "TO_BOOL", "UNARY_NOT")) or test.name == "close"


def _is_bare(steps: Sequence[_Step], place: int) -> bool:
    after = [step.op for step in steps[place + 1 : place + 3]]
    if steps[place + 1].name in ("__dict__", "__getattribute__"):
        return True
    if after[0].endswith("_ATTR") or (after[0] in ("COPY", "DUP_TOP") and after[1] == "LOAD_ATTR"):
        return False
    asks_its_type = after[0].startswith("CALL") and steps[place - 2].name == "isinstance"
    return not (asks_its_type or steps[place - 1][:2] == ("LOAD_GLOBAL", "super"))


def _has_a_literal_name(arguments: Sequence[_Step]) -> bool:
    """Of a `getattr` with a simple object, and at most a simple default."""
    ops = [step.op for step in arguments if step.op not in ("LOAD_ATTR", "PUSH_NULL")]
    is_simple = len(ops) > 3 and ops[0].startswith(_PUSHES) and ops[1] == "LOAD_CONST"
    return is_simple and ops[2 + ops[2].startswith((*_PUSHES, "BUILD_"))].startswith("CALL")


def _subscripts_after(steps: Sequence[_Step], place: int) -> int:
    """How often the value that this step leaves is indexed, before anything else can see it."""
    if place + 1 == len(steps):
        return 0
    following = steps[place + 1]
    if following.op == "LOAD_ATTR":
        return {"shape": ANY_DEPTH, "dtype": ANY_DEPTH, "get": 1}.get(str(following.name), 0)
    if following.op == "CONTAINS_OP" or _is_argument_of_len(steps, place):
        return 1
    if not following.op.startswith(_PUSHES):
        return 0
    above = 0
    for end in range(place + 1, len(steps)):
        step, above = steps[end], above + steps[end].effect
        if step.op.startswith(_SHUFFLES):
            return 0
        if above <= 0:
            is_subscript = step.op == "BINARY_SUBSCR" and above == 0
            return 1 + _subscripts_after(steps, end) if is_subscript else 0
    return 0


def _is_stored_into(steps: Sequence[_Step], place: int) -> bool:
    """As the `rows` of `rows[key] = value`."""
    above = 0
    for step in steps[place + 1 :]:
        if step.op == "STORE_SUBSCR":
            return above == 1
        above += step.effect
        if above <= 0 or step.op.startswith(_SHUFFLES):
            break
    return False


def _is_tested_for_none(after: Sequence[_Step]) -> bool:
    is_compared = after[0][:2] == ("LOAD_CONST", None) and after[1].op == "IS_OP"
    return is_compared or after[0].op.endswith(("IF_NONE", "IF_NOT_NONE"))


def _is_argument_of_len(steps: Sequence[_Step], place: int) -> bool:
    call = steps[place + 1]
    if call.op not in ("CALL", "CALL_FUNCTION") or call.name != 1:
        return False
    while place > 1 and steps[place].op == "LOAD_ATTR":
        place -= 1
    return steps[place - 1][:2] == ("LOAD_GLOBAL", "len")


def attributes_of_others(code: CodeType) -> Iterator[str]:
    """Those that this code itself loads from any object but `self`."""
    steps = _steps(code)
    for before, step in itertools.pairwise(steps):
        if step.op == "LOAD_ATTR" and before.name != "self":
            yield str(step.name)


def loads_of(name: str, code: CodeType) -> Iterator[tuple[str, str]]:
    """For each load of that attribute by this code itself: the variable that it is taken from, and
    the attribute that is taken from it in turn. Either may be empty."""
    steps = _steps(code)
    for before, step, after in zip(steps, steps[1:], steps[2:], strict=False):
        if step[:2] == ("LOAD_ATTR", name):
            variable = before.name if before.op in _VARIABLES else ""
            yield str(variable), str(after.name) if after.op == "LOAD_ATTR" else ""


def variables_loaded_by(code: CodeType) -> set[str]:
    """By this code itself, other than to make a closure."""
    return {
        str(step.name)
        for step in _steps(code)
        if step.op in ("LOAD_GLOBAL", "LOAD_DEREF")
        or (step.op == "LOAD_FAST" and step.name not in (*code.co_cellvars, *code.co_freevars))
    }


def locals_used_later(frame: FrameType) -> frozenset[str]:
    """Those whose present value it may load, once the call that it is making returns."""
    return _live_after(frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=256)
def _live_after(code: CodeType, offset: int) -> frozenset[str]:
    if {"locals", "vars"} & set(code.co_names):
        return frozenset((*code.co_varnames, *code.co_cellvars, *code.co_freevars))
    instructions = list(dis.get_instructions(code))
    places = {one.offset: place for place, one in enumerate(instructions)}
    start = sum(one.offset <= offset for one in instructions)

    def is_loaded(name: str) -> bool:
        todo, seen = [start], set()
        while todo:
            if (place := todo.pop()) in seen or place == len(instructions):
                continue
            seen.add(place)
            one = instructions[place]
            if use := next((op for op, own in _uses_of_locals(one) if own == name), None):
                if use == "LOAD_FAST":
                    return True
                continue
            todo += [places[one.argval]] if one.opcode in (*dis.hasjrel, *dis.hasjabs) else []
            todo += [] if one.opname.startswith(_ENDS) else [place + 1]
        return False

    return frozenset((*filter(is_loaded, code.co_varnames), *code.co_cellvars, *code.co_freevars))


def drops_the_result(frame: FrameType) -> bool:
    """Whether the call that it is making is a statement of its own."""
    return _is_followed_by_a_pop(frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=256)
def _is_followed_by_a_pop(code: CodeType, offset: int) -> bool:
    pairs = itertools.pairwise(dis.get_instructions(code))
    call, after = next((pair for pair in pairs if pair[1].offset > offset), (None, None))
    return bool(call and after and call.opname.startswith("CALL") and after.opname == "POP_TOP")
