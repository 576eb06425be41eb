"""Turning stacks into what reports show: the user's own frames first, and no local variables."""

from __future__ import annotations

import ast
import functools
import hashlib
import linecache
import os
import re
import sysconfig
import traceback
from collections.abc import Iterator, Sequence
from enum import Enum
from types import FrameType

from lightning_collguard.compat import backends
from lightning_collguard.compat.flight_recorder import Frame
from lightning_collguard.protocol.messages import SIGNAL, Failure, Fate, Site

_MAX_FRAMES = 200
_MAX_TRACEBACK = 16000
_FRAMEWORKS = re.compile(
    r"-packages/(torch|torchmetrics|torchdata|lightning\w*|pytorch_lightning|fsspec|tqdm|typing_extensions\.py)(/|$)"
)
_PACKAGE = os.path.dirname(os.path.dirname(__file__)).replace("\\", "/")
_STDLIB = sysconfig.get_paths()["stdlib"].replace("\\", "/")
_RANK_TEST = re.compile(
    r"\b(_?((global|local|node|get|world|dp|tp)_)*rank|\w*(global|rank)_?(zero|0)\w*|is_(main|master)\w*)\b(?!\.)",
    re.IGNORECASE,
)
_STEP_ROUTINE = re.compile(r"trainer/trainer\.py:_run$|:_engine_run_backward$|nn/modules/module\.py:_call_impl$")
_DECORATORS = frozenset({"wrapper", "wrapped_fn", "wrapped_func", "inner", "decorate_context", "__call__", "__exit__"})
_KNOWN_CALLS = (
    ("connectors/signal_connector.py", "", SIGNAL),
    ("logger_connector/result.py", "", "self.log(..., sync_dist=True)"),
    ("torchmetrics/metric.py", "", "a metric's compute()"),
    ("trainer/trainer.py", "save_checkpoint", "trainer.save_checkpoint()"),
    ("trainer/trainer.py", "log_dir", "trainer.log_dir"),
    ("fabric/fabric.py", "save", "fabric.save()"),
    ("fabric/fabric.py", "load", "fabric.load()"),
)
"""The end of a path, a function in it ("" for any), and the name by which users know that call."""


class Owner(Enum):
    """Whose code a file is."""

    USER = "user"
    LIBRARY = "library"
    """An installed package other than a framework. It may be the program itself, as litgpt is."""
    FRAMEWORK = "framework"
    """torch, Lightning, their companions, the standard library and this package."""


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield ``frame`` and its callers, innermost first."""
    for _ in range(_MAX_FRAMES):
        if frame is None:
            return
        yield frame
        frame = frame.f_back


def walk(frame: FrameType | None) -> list[Frame]:
    """Return the path, line and function of ``frame`` and its callers, innermost first."""
    return [(each.f_code.co_filename, each.f_lineno or 0, each.f_code.co_name) for each in outwards(frame)]


def show(frame: Frame) -> str:
    """Return a frame as reports write it: ``path:line in function``."""
    return f"{frame[0][-300:]}:{frame[1]} in {frame[2][:100]}"


def user_frames(frames: Sequence[Frame], most: int = 3) -> tuple[str, ...]:
    """Return the user's innermost frames; where the whole program is installed, those outside the frameworks."""
    chosen = [frame for frame in frames if owner(frame[0]) is Owner.USER]
    installed = [frame for frame in frames if owner(frame[0]) is Owner.LIBRARY]
    only_a_script = len(chosen) == 1 and chosen[0][2] == "<module>"
    if not chosen or (installed and only_a_script and _runs_the_training(frames, installed[-1])):
        chosen = installed + chosen
    return tuple(map(show, chosen[:most]))


def in_debugger(frames: Sequence[Frame]) -> bool:
    """Whether the thread sits at the prompt of pdb, ipdb, or an IDE's debugger."""
    return any((name == "interaction" and "db" in path) or name == "do_wait_suspend" for path, _, name in frames)


def failure_of(error: BaseException, fate: Fate = Fate.PENDING, *, with_source: bool = True) -> Failure:
    """Describe ``error`` for the other ranks.

    Args:
        error: The exception.
        fate: What has become of it.
        with_source: Quote the lines of code. That reads files, which may block.
    """
    frames = [(f.f_code.co_filename, line or 0, f.f_code.co_name) for f, line in traceback.walk_tb(error.__traceback__)]
    cls = type(error)
    name = cls.__qualname__ if cls.__module__ in ("builtins", "__main__") else f"{cls.__module__}.{cls.__qualname__}"
    try:
        summary = f"{name}: {error}".strip().partition("\n")[0].removesuffix(":")
    except Exception:
        summary = name
    if with_source:
        text = "".join(traceback.format_exception(error))
    else:
        places = "".join(f'  File "{path}", line {line}, in {function}\n' for path, line, function in frames)
        text = f"Traceback (most recent call last):\n{places}{summary}\n"
    if len(text) > _MAX_TRACEBACK:
        text = f"{text[: _MAX_TRACEBACK // 4]}...{text[-3 * _MAX_TRACEBACK // 4 :]}"
    return Failure(summary[:400], user_frames(frames[::-1]), text, fate, backends.is_backend_error(error))


def site(op: str, frames: Sequence[Frame], shape: str = "", nbytes: int | None = None) -> Site:
    """Describe a collective by the stack that called it. This reads the user's source files, which may block."""
    if not frames:
        return Site(op, shape, nbytes)
    places = ";".join(f"{os.path.basename(path)}:{line}" for path, line, _ in frames if not _is_own_wrapper(path))
    users = [frame for frame in frames if owner(frame[0]) is not Owner.FRAMEWORK]
    called = frames[: frames.index(users[0])] if users else frames
    return Site(
        op=op,
        shape=shape,
        nbytes=nbytes,
        key=hashlib.blake2s(places.encode(errors="replace"), digest_size=5).hexdigest(),
        frames=user_frames(frames),
        via=_name_of_call(called),
        conditional=any(_under_rank_test(path, line) for path, line, _ in users)
        or any(path.endswith("rank_zero.py") for path, _, _ in frames),
    )


@functools.lru_cache(maxsize=4096)
def owner(path: str) -> Owner:
    """Return whose code the file at ``path`` is."""
    path = path.replace("\\", "/")
    if path.startswith(_PACKAGE + "/"):
        return Owner.USER if path.startswith(f"{_PACKAGE}/demo/") else Owner.FRAMEWORK
    if "-packages/" in path:
        return Owner.FRAMEWORK if _FRAMEWORKS.search(path) else Owner.LIBRARY
    return Owner.FRAMEWORK if path.startswith((_STDLIB + "/", "<frozen", "<string>")) else Owner.USER


def _is_own_wrapper(path: str) -> bool:
    """Whether this is one of the guard's frames that only some steps have, and that so must not tell calls apart."""
    return path.replace("\\", "/").endswith(("/compat/patches.py", "/probes/step_hooks.py"))


def _name_of_call(called: Sequence[Frame]) -> str:
    """Return the name of what the user's innermost frame called; "" for the routine of a step."""
    paths = [(path.replace("\\", "/"), name) for path, _, name in called]
    routine = any(_STEP_ROUTINE.search(f"{path}:{name}") for path, name in paths)
    for suffix, function, known_as in _KNOWN_CALLS:
        if (not function or not routine) and any(p.endswith(suffix) and function in ("", n) for p, n in paths):
            return known_as
    names = [name for _, name in paths if name not in _DECORATORS]
    return "" if routine or not names else f"{names[-1]}()"


def _runs_the_training(frames: Sequence[Frame], outermost_installed: Frame) -> bool:
    """Whether an installed program calls Lightning, so that the user's script only starts it."""
    inner = frames[: frames.index(outermost_installed)]
    return any("lightning" in path and owner(path) is Owner.FRAMEWORK for path, _, _ in inner)


@functools.lru_cache(maxsize=1024)
def _under_rank_test(path: str, line: int) -> bool:
    return any(first <= line <= last for first, last in _rank_branches(path))


@functools.lru_cache(maxsize=64)
def _rank_branches(path: str) -> list[tuple[int, int]]:
    """Return the first and last line of each ``if`` in the file whose test mentions the rank."""
    try:
        tree = ast.parse("".join(linecache.getlines(path)))
    except (SyntaxError, ValueError):
        return []
    tests = (node for node in ast.walk(tree) if isinstance(node, ast.If) and _RANK_TEST.search(ast.unparse(node.test)))
    return [(node.body[0].lineno, node.end_lineno or 0) for node in tests]
