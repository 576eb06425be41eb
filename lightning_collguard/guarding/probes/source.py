"""Finds out what the text of the user's source files says about a line. This reads those files, so it may block.

It uses ``tokenize``, and must never use ``ast``. Before Python 3.11.8, an ``ast.parse`` on one thread can make one on
another raise ``SystemError`` (CPython issue 106905), and a healthy training thread parses as it imports parts of torch.
"""

from __future__ import annotations

import functools
import linecache
import re
import symtable
import tokenize
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from lightning_collguard._internals.compat.flight_recorder import Frame

_RANK_TEST = re.compile(
    r"\b(_?((global|local|node|get|world|dp|tp|ddp)_)*rank|\w*(global|rank)_?(zero|0)\w*|"
    r"is_(local_)?(main|master|chief|primary)\w*|(main|master)_process)\b(?!\.)",
    re.IGNORECASE,
)
_COMPARISONS = {"==", "!=", "<", "<=", ">", ">=", "in", "is"}
_LOOSER_THAN_A_COMPARISON = {"and", "or", "if", "lambda", ","}
_LOOPS = ("for", "while")
_JUMPS = {"return", "continue"}
_LATER_CLAUSES = ("elif", "else", "except", "finally")


@dataclass(frozen=True)
class Surroundings:
    """Describes the statements of a function that decide whether, and how often, one of its lines runs."""

    under_rank_test: bool = False
    """A test of the rank decides if it runs."""
    under_test: bool = False
    """Some test does."""
    blocks: tuple[int, ...] = ()
    """The first line of each loop and ``with`` block that it is in, innermost first."""
    passed_loops: tuple[int, ...] = ()
    """The first line of each loop before it that leads to it with no test in between, the nearest first."""


@dataclass
class _Statement:
    """Holds a simple statement, or the header of a block. Either may take up several lines."""

    first_line: int
    last_line: int
    depth: int
    words: list[str] = field(default_factory=list)
    bare_words: list[str] = field(default_factory=list)
    """The words that are not in brackets. The parentheses around an assigned value do not count as brackets."""
    ends_in_jump: bool = False
    """Its block ends with ``return`` or ``continue``."""


@functools.lru_cache(maxsize=1024)
def surroundings(path: str, line: int) -> Surroundings:
    """Describe what surrounds a line. A file that cannot be read has nothing around its lines."""
    tests: list[_Statement] = []
    blocks: list[int] = []
    passed: list[int] = []
    for statement, holds_line in _way_back(path, line):
        keyword = statement.words[0]
        if not holds_line:
            if keyword in _LOOPS and not tests:
                passed.append(statement.first_line)
            elif keyword == "if" and statement.ends_in_jump:  # what follows is as good as its `else`
                tests.append(statement)
        elif "def" in statement.words:
            break
        elif keyword in ("if", "elif") and line > statement.last_line:
            tests.append(statement)
        elif keyword in (*_LOOPS, "with"):
            blocks.append(statement.first_line)
    conditions = [list(takewhile(lambda word: word not in _JUMPS, test.words)) for test in tests]
    by_rank = any(_names_rank(words) or not _rank_flags(path).isdisjoint(words) for words in conditions)
    return Surroundings(by_rank, bool(tests), tuple(blocks), tuple(passed))


def only_call_of(name: str, paths: Sequence[str]) -> Frame | None:
    """Return the place where these files call a function of that name, if there is exactly one."""
    found = [
        (path, statement.first_line)
        for path in dict.fromkeys(paths)
        for statement in _statements(path)
        if f" {name} (" in f" {' '.join(statement.words)}" and "def" not in statement.words
    ]
    if len(found) != 1:
        return None
    headers = (statement.words for statement, holds_line in _way_back(*found[0]) if holds_line)
    return (*found[0], next((words[words.index("def") + 1] for words in headers if "def" in words), "<module>"))


def _way_back(path: str, line: int) -> Iterator[tuple[_Statement, bool]]:
    """Go from ``line`` to the top of its file, and pass over the insides of the blocks that it is not in.

    Yield each statement on the way, with whether it holds the line. An ``if`` or a loop also holds its ``else``.
    """
    depth, in_later_clause = None, False
    for statement in reversed(_statements(path)):
        if statement.first_line <= line and (depth is None or statement.depth <= depth):
            holds_line = statement.depth != depth or in_later_clause
            depth, in_later_clause = statement.depth, holds_line and statement.words[0] in _LATER_CLAUSES
            yield statement, holds_line


@functools.lru_cache(maxsize=64)
def _rank_flags(path: str) -> frozenset[str]:
    """Return the names to which the file assigns a comparison of the rank, as in ``verbose = rank == 0``."""
    flags = set()
    for statement in _statements(path):
        if "=" in (bare := statement.bare_words):
            name, value = bare[bare.index("=") - 1], bare[bare.index("=") + 1 :]
            is_comparison = not _COMPARISONS.isdisjoint(value) and _LOOSER_THAN_A_COMPARISON.isdisjoint(value)
            if is_comparison and name.isidentifier() and _names_rank(statement.words[statement.words.index("=") :]):
                flags.add(name)
    return frozenset(flags)


def _names_rank(words: Sequence[str]) -> bool:
    return bool(_RANK_TEST.search(" ".join(words).replace(" .", ".")))


@functools.lru_cache(maxsize=16)
def _statements(path: str) -> list[_Statement]:
    """Return the statements of a file; none if it is not Python."""
    lines = linecache.getlines(path)
    try:
        symtable.symtable("".join(lines), path, "exec")  # checks the syntax, and makes no objects of `ast`
        return list(_split(lines))
    except (SyntaxError, ValueError, tokenize.TokenError):
        return []


def _split(lines: Sequence[str]) -> Iterator[_Statement]:
    headers: list[_Statement] = []
    brackets: list[bool] = []  # for each open bracket, whether it hides its words from `bare_words`
    statement: _Statement | None = None
    previous: _Statement | None = None
    for kind, word, (line, _), _, _ in tokenize.generate_tokens(iter(lines).__next__):
        if kind == tokenize.INDENT and previous:
            headers.append(previous)
        elif kind == tokenize.DEDENT:
            headers.pop()
        elif kind == tokenize.NEWLINE and statement:
            statement.last_line = line
            statement.ends_in_jump = not _JUMPS.isdisjoint(statement.words)  # as in `if rank: return`
            if headers:
                headers[-1].ends_in_jump = statement.words[0] in _JUMPS
            yield statement
            statement, previous = None, statement
        elif word.strip() and kind != tokenize.COMMENT:
            statement = statement or _Statement(line, line, len(headers))
            if kind == tokenize.OP and word in "([{":
                brackets.append(word != "(" or statement.words[-1:] != ["="])
            if not any(brackets):
                statement.bare_words.append(word)
            if kind == tokenize.OP and word in ")]}":
                brackets.pop()
            statement.words.append(word)
