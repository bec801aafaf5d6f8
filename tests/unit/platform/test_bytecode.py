"""These also run on the oldest and the newest Python."""

import sys
from types import FunctionType

import pytest

from autotune.platform import bytecode
from autotune.platform.bytecode import attributes_of_others, outline_of, words_in


def code_of(body):
    scope = {}
    exec(f"def read(self, index, other):\n    {body}", scope)
    return scope["read"].__code__


@pytest.mark.parametrize(
    ("body", "depth"),
    [
        ("return self.rows[index]", 1),
        ("return index, other, self.rows[5 * index + len(other)]", 1),
        ("return self.rows[other][index : index + 2, 0]", 2),
        ("return self.rows[index:other]", 1),
        ("return self.rows[self.order[index] % len(self.rows)]", 1),
        ("return self.rows.get(index) if index in self.rows else self.rows.shape", 1),
        ("return [self.rows[i] for i in index]", 1),
        ("return self.rows", 0),
        ("return other[self.rows]", 0),
        ("return other(self.rows, index)[index]", 0),
        ("return (self.rows, other)[index]", 0),
        ("return (self.rows + other)[index]", 0),
        ("return self.rows.take(index)", 0),
        ("return self.rows[index], sum(self.rows)", 0),
        ("self.rows[index] = other", 0),
        ("self.rows[index] += 1", 0),
        ("del self.rows[index]", 0),
    ],
)
def test_how_often_a_name_is_indexed(body, depth):
    assert words_in(code_of(body)).own_subscripts["rows"] == depth


def test_an_attribute_is_no_global():
    words = words_in(code_of("return cv2.imread(other.T, flags=G)"))
    assert words.globals == {"cv2", "G"} and words.attributes == {"imread", "T"}
    assert ("cv2", "imread") in words.dotted and "flags" in words.strings


def test_self_is_known_also_as_the_second_of_two_loads():
    assert list(attributes_of_others(code_of("return index, self.own, index, other.last"))) == [
        "last"
    ]


@pytest.mark.parametrize(
    ("body", "catches", "counts"),
    [
        ("try: index()\n    except OSError: self.errors += 1", True, True),
        ("with other: self.failed.append(index)", False, True),
        ("self.last = index + 1", False, False),
    ],
)
def test_handlers_and_counts(body, catches, counts):
    words = words_in(code_of(body))
    assert (words.catches, words.keeps_count) == (catches, counts)


def test_a_call_knows_whether_its_result_is_dropped():
    seen = []

    def call():
        seen.append(bytecode.drops_the_result(sys._getframe(1)))

    for _ in range(50):  # the interpreter specialises code that runs often
        call()
        kept = call()
        str(call())
        first, _ = call(), kept
        call() or first
    assert seen == [True, False, False, False, False] * 50


def test_an_outline_agrees_with_the_words():
    many = "".join(f"  self.a{number} = b{number}\n" for number in range(300))
    source = f"def read(self):\n  global last\n{many}  import os.path\n  last = self.c['d']"
    code = compile(source, "", "exec").co_consts[0]
    outline, words = outline_of(code), words_in(code)
    assert outline[1:] == (words.stored, {"last"}, {"os.path"})
    assert outline.names >= words.names | {"d"}


@pytest.mark.parametrize(
    ("body", "is_used"),
    [
        ("return self(other)", False),
        ("other = self(other)\n    return other", False),
        ("index, other = self(other), 1\n    return index, other", False),
        ("if index: return self(other)\n    return other", False),
        ("for _ in range(1): other = self(other)\n    return other", False),
        ("return self(other), other", True),
        ("result = self(other)\n    return other if index < 0 else result", True),
        ("for _ in range(1): self(other)", True),
        ("look = lambda: other\n    return self(other), look()", True),
        ("return self(other), locals()", True),
    ],
)
def test_which_locals_are_used_after_a_call(body, is_used):
    found = set()
    read = FunctionType(code_of(body), {})
    read(lambda _: found.update(bytecode.locals_used_later(sys._getframe(1))), 1, 2)
    assert ("other" in found) == is_used


@pytest.mark.parametrize(
    ("body", "is_passed_on"),
    [
        ("self.rows[index + 1] = other(index)", False),
        ("index = self.rows[index] = other", False),
        ("return self.rows.setdefault(index, other)", False),
        ("return self.rows is not None and index in self.rows", False),
        ("if self.rows is None: return self.rows[index]", False),
        ("other[index] = self.rows", True),
        ("other[self.rows] = index", True),
        ("return other(self.rows)", True),
        ("del self.rows[index]", True),
    ],
)
def test_whether_a_name_is_used_for_more_than_its_items(body, is_passed_on):
    assert ("rows" in words_in(code_of(body)).passed_on) == is_passed_on
