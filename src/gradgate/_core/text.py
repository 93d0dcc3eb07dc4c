"""Reading ``clip=`` and ``accumulate=`` from text as ``repr`` prints it. Nothing is evaluated."""

from __future__ import annotations

import ast
import difflib
import inspect
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")

_WORDS = {"inf": math.inf, "none": None, "null": None}
"""Bare words that stand for a value, in any case. Command lines and YAML spell None differently."""
_INFINITY = re.compile(r"""(math|np|numpy|jnp|torch)\.inf|float\((["'])inf\2\)""")
_SWITCHES = {"off", "false", "no", "on", "true", "yes"}


@dataclass(frozen=True)
class Grammar:
    """The text of one option: literals, and calls of ``classes`` with literals or further calls."""

    option: str
    classes: Sequence[type]
    noun: str
    """What the classes are called in a message."""
    example: str

    def parse(self, text: str, convert: Callable[[Any], T]) -> T:
        """``convert`` of the value. Every fault is a ``ValueError`` that shows its place."""
        parser = _Parser(self, text)
        return parser.converted(parser.tree(), convert)

    def parse_list(self, text: str, convert: Callable[[Any], T]) -> list[T]:
        """The same for each of several items, with commas between them and brackets or none."""
        parser = _Parser(self, text)
        tree = parser.tree()
        if re.fullmatch(r"\d+,\d+", text.strip()):  # which would be read as two numbers
            raise parser.error(
                text.strip().index(","),
                "A comma separates items. Write one number with a decimal point, as in 1.5.",
            )
        items = tree.elts if isinstance(tree, ast.Tuple | ast.List) else [tree]
        return [parser.converted(item, convert) for item in items]


class _Parser:
    def __init__(self, grammar: Grammar, text: str) -> None:
        self._grammar = grammar
        self._classes = {kind.__name__: kind for kind in grammar.classes}
        # On one line, so that YAML's block text parses and a column says where a fault is.
        self._text = " ".join(line.strip() for line in text.splitlines()).strip("\ufeff ")

    def tree(self) -> ast.expr:
        if not self._text:
            raise self.error(0, "The text is empty.")
        try:
            tree = ast.parse(self._text, mode="eval").body
        except SyntaxError as error:
            column = (error.offset or len(self._text) + 1) - 1
            problem = f"This is not well formed ({error.msg}).{self._syntax_hint()}"
            raise self.error(column, problem) from None
        except (ValueError, RecursionError, MemoryError):  # a null byte, or nesting without end
            raise self.error(0, "This is not well formed.") from None
        if b"#" in self._text.encode()[tree.end_col_offset :]:
            raise self.error(self._text.rindex("#"), "A comment would hide all that follows it.")
        return tree

    def _syntax_hint(self) -> str:
        unquoted = re.sub(r"""(["']).*?\1""", "", self._text)
        if unquoted.count("(") > unquoted.count(")"):
            return " YAML cuts text at its commas inside […] and {…}, so there it needs quotes."
        if "*" in unquoted:
            return " A pattern needs quotes, as in exclude='*.bias'."
        if re.search(r"(?<!\w)\.inf\b", unquoted):
            return " In text, infinity is inf."
        return ""

    def converted(self, node: ast.expr, convert: Callable[[Any], T]) -> T:
        value = self._value(node)
        with self._blaming(node):
            return convert(value)

    def _value(self, node: ast.expr, is_argument: bool = False) -> Any:
        match node:
            case ast.Constant(value=int() | float() | str() | None as value):
                return value
            case ast.Name(id=word) if word.lower() in _WORDS:
                return _WORDS[word.lower()]
            case ast.Attribute() | ast.Call() if _INFINITY.fullmatch(self._name(node)):
                return math.inf
            case ast.UnaryOp(
                ast.USub() | ast.UAdd() as sign,
                ast.Constant() | ast.Name() | ast.Attribute() | ast.Call(),
            ):
                if type(number := self._value(node.operand)) in (int, float):
                    return -number if isinstance(sign, ast.USub) else number
            case ast.Tuple(elts=items) | ast.List(elts=items):
                return [self._value(item, is_argument) for item in items]
            case ast.Dict():
                return self._dict(node)
            case ast.Call():
                return self._call(node)
            case ast.Name() | ast.Attribute():
                if (name := self._name(node)) in self._classes:
                    raise self._at(node, f"{name} needs its parentheses: {name}().")
                if is_argument:
                    remedy = " If it is text, put it in quotes."
                elif name.lower() in _SWITCHES:
                    remedy = " Give a value, or leave the option out."
                else:
                    remedy = self._suggestion(name)
                raise self._at(node, f"{name} is not known.{remedy}")
        raise self._at(node, "Only plain values can stand here, since nothing is evaluated.")

    def _dict(self, node: ast.Dict) -> dict[Any, Any]:
        result = {}
        for key_node, value_node in zip(node.keys, node.values, strict=True):
            if not isinstance(key_node, ast.Constant):
                raise self._at(key_node or value_node, "A key must be a whole number, 0 or more.")
            if (key := self._value(key_node)) in result:
                raise self._at(key_node, f"The key {key!r} is given twice.")
            result[key] = self._value(value_node)
        return result

    def _call(self, node: ast.Call) -> Any:
        if (name := self._name(node.func)) not in self._classes:
            raise self._at(node, f"{name} is not known.{self._suggestion(name)}")
        kind = self._classes[name]
        known = list(inspect.signature(kind).parameters)
        arguments, keywords = [self._value(item, is_argument=True) for item in node.args], {}
        for keyword in node.keywords:
            if keyword.arg not in known:
                problem = f"{name} has no argument {keyword.arg or '**'}, only {', '.join(known)}."
                raise self._at(keyword, problem)
            if keyword.arg in keywords:
                raise self._at(keyword, f"{keyword.arg} is given twice.")
            keywords[keyword.arg] = self._value(keyword.value, is_argument=True)
        with self._blaming(node):
            return kind(*arguments, **keywords)

    @contextmanager
    def _blaming(self, node: ast.expr) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError, IndexError, OverflowError) as error:
            raise self._at(node, f"{str(error).replace('.__init__', '').rstrip('.')}.") from None

    def _name(self, node: ast.expr) -> str:
        return (ast.get_source_segment(self._text, node) or "").removeprefix("gradgate.")

    def _suggestion(self, name: str) -> str:
        by_lower_case = {known.lower(): known for known in self._classes}
        close = difflib.get_close_matches(name.rpartition(".")[2].lower(), by_lower_case, n=1)
        return f" Did you mean {by_lower_case[close[0]]}?" if close else ""

    def _at(self, node: ast.expr | ast.keyword, problem: str) -> ValueError:
        column = len(self._text.encode()[: node.col_offset].decode())  # the offset counts bytes
        return self.error(column, problem)

    def error(self, column: int, problem: str) -> ValueError:
        grammar = self._grammar
        return ValueError(
            f"Cannot read the text of {grammar.option}=. {problem}\n"
            f"    {self._text}\n"
            f"    {' ' * column}^\n"
            f"The {grammar.noun} are {', '.join(self._classes)}. For example: {grammar.example}"
        )
