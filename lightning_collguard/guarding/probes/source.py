"""What the text of the user's source files says about a line. This reads those files, so it may block."""

from __future__ import annotations

import ast
import functools
import linecache
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lightning_collguard._internals.compat import parsing
from lightning_collguard._internals.compat.flight_recorder import Frame

_RANK_TEST = re.compile(
    r"\b(_?((global|local|node|get|world|dp|tp|ddp)_)*rank|\w*(global|rank)_?(zero|0)\w*|"
    r"is_(local_)?(main|master|chief|primary)\w*|(main|master)_process)\b(?!\.)",
    re.IGNORECASE,
)
_LOOPS = (ast.For, ast.While)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(frozen=True)
class Surroundings:
    """The statements of its own function that decide whether, and how often, a line runs."""

    under_rank_test: bool = False
    """A test of the rank decides if it runs."""
    under_test: bool = False
    """Some test does."""
    blocks: tuple[int, ...] = ()
    """The first line of each loop and ``with`` block that it is in, innermost first."""
    passed_loops: tuple[int, ...] = ()
    """The first line of each loop before it that leads to it with no test in between, the nearest first."""


@functools.lru_cache(maxsize=1024)
def surroundings(path: str, line: int) -> Surroundings:
    """Describe what surrounds a line. A file that cannot be read has nothing around its lines."""
    tests: list[ast.expr] = []
    blocks: list[int] = []
    passed: list[int] = []
    for earlier, statement in _way_to(_parse(path), line):
        for each in earlier:
            if isinstance(each, _LOOPS):
                passed.insert(0, each.lineno)
            elif isinstance(each, ast.If) and isinstance(each.body[-1], (ast.Return, ast.Continue)):
                tests.append(each.test)  # what follows is as good as its `else`
                passed.clear()
        if isinstance(statement, _FUNCTIONS):
            tests, blocks, passed = [], [], []
        elif isinstance(statement, ast.If) and line > (statement.test.end_lineno or 0):
            tests.append(statement.test)
            passed.clear()
        elif isinstance(statement, (*_LOOPS, ast.With)):
            blocks.insert(0, statement.lineno)
    by_rank = any(_depends_on_rank(test, _rank_flags(path)) for test in tests)
    return Surroundings(by_rank, bool(tests), tuple(blocks), tuple(passed))


def only_call_of(name: str, paths: Sequence[str]) -> Frame | None:
    """Return the place where these files call a function of that name, if there is exactly one."""
    found = {
        (path, node.lineno): (path, node.lineno, getattr(scope, "name", "<module>"))  # an inner scope comes later
        for path in dict.fromkeys(paths)
        for scope in ast.walk(_parse(path))
        if isinstance(scope, (ast.Module, *_FUNCTIONS))
        for node in ast.walk(scope)
        if isinstance(node, ast.Call) and _name(node.func) == name
    }
    return next(iter(found.values())) if len(found) == 1 else None


def _way_to(node: ast.AST, line: int) -> Iterator[tuple[Sequence[ast.AST], ast.AST]]:
    """Yield each statement that holds ``line``, outermost first, with those that come before it in its block."""
    for field in ("body", "orelse", "handlers", "finalbody"):
        block = getattr(node, field, [])
        for index, statement in enumerate(block):
            if statement.lineno <= line <= statement.end_lineno:
                yield block[:index], statement
                yield from _way_to(statement, line)
                return


@functools.lru_cache(maxsize=64)
def _rank_flags(path: str) -> frozenset[str]:
    """Return the names to which the file assigns a comparison of the rank, as in ``verbose = rank == 0``."""
    return frozenset(
        _name(target)
        for node in ast.walk(_parse(path))
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Compare) and _depends_on_rank(node.value)
        for target in node.targets
    ) - {""}


def _depends_on_rank(test: ast.expr, flags: frozenset[str] = frozenset()) -> bool:
    return bool(_RANK_TEST.search(ast.unparse(test))) or any(_name(node) in flags for node in ast.walk(test))


def _name(node: ast.AST) -> str:
    """Return the name of a variable or an attribute, or ``""``."""
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


@functools.lru_cache(maxsize=16)
def _parse(path: str) -> ast.Module:
    try:
        return parsing.parse("".join(linecache.getlines(path)))
    except (SyntaxError, ValueError, TimeoutError):
        return ast.Module([], [])
