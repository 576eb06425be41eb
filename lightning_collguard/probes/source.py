"""What the text of the user's source files says about a line. This reads those files, so it may block."""

from __future__ import annotations

import ast
import functools
import linecache
import re
from collections.abc import Iterator, Sequence

from lightning_collguard.compat.flight_recorder import Frame

_RANK_TEST = re.compile(
    r"\b(_?((global|local|node|get|world|dp|tp)_)*rank|\w*(global|rank)_?(zero|0)\w*|is_(main|master)\w*)\b(?!\.)",
    re.IGNORECASE,
)


@functools.lru_cache(maxsize=1024)
def under_rank_test(path: str, line: int) -> bool:
    """Whether a test of the rank decides if this line runs."""
    return any(first <= line <= last for first, last in _rank_branches(path))


def only_call_of(name: str, paths: Sequence[str]) -> Frame | None:
    """Return the place where these files call a function of that name, if there is exactly one."""
    found = {
        node.lineno: (path, node.lineno, function.name)  # an inner function comes later, and replaces the outer
        for path in dict.fromkeys(paths)
        for function in ast.walk(_parse(path))
        if isinstance(function, ast.FunctionDef)
        for node in ast.walk(function)
        if isinstance(node, ast.Call) and name in (getattr(node.func, "attr", ""), getattr(node.func, "id", ""))
    }
    return next(iter(found.values())) if len(found) == 1 else None


@functools.lru_cache(maxsize=64)
def _rank_branches(path: str) -> list[tuple[int, int]]:
    """Return the first and last line of each stretch of the file that runs on some ranks only."""
    return [branch for node in ast.walk(_parse(path)) for branch in _branches_in(node)]


def _branches_in(node: ast.AST) -> Iterator[tuple[int, int]]:
    if _tests_the_rank(node):
        assert isinstance(node, ast.If)
        yield node.body[0].lineno, node.end_lineno or 0
    if isinstance(node, ast.FunctionDef):
        for statement in node.body:  # some ranks return early, so the rest of the function is the others'
            if (
                isinstance(statement, ast.If)
                and isinstance(statement.body[-1], ast.Return)
                and _tests_the_rank(statement)
            ):
                yield (statement.end_lineno or 0) + 1, node.end_lineno or 0


def _tests_the_rank(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and bool(_RANK_TEST.search(ast.unparse(node.test)))


def _parse(path: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(path)))
    except (SyntaxError, ValueError):
        return ast.Module([], [])
