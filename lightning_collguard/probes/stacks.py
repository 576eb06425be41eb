"""Stacks as reports show them: the user's own frames first, and no local variables."""

from __future__ import annotations

import ast
import functools
import hashlib
import linecache
import os
import re
import sysconfig
import traceback
from collections.abc import Sequence
from types import FrameType
from typing import Literal

from lightning_collguard.protocol.messages import SIGNAL, Failure, Site

Frame = tuple[str, int, str]

_FRAMEWORKS = re.compile(
    r"-packages/(torch|torchmetrics|torchdata|lightning\w*|pytorch_lightning|fsspec|tqdm|typing_extensions\.py)(/|$)"
)
_PACKAGE = os.path.dirname(os.path.dirname(__file__)).replace("\\", "/")
_STDLIB = sysconfig.get_paths()["stdlib"].replace("\\", "/")
_RANK_TEST = re.compile(
    r"\b(_?((global|local|node|get|world|dp|tp)_)*rank|\w*(global|rank)_?(zero|0)\w*|is_(main|master)\w*)\b(?!\.)",
    re.IGNORECASE,
)
_ROUTINE = re.compile(r"trainer/trainer\.py:_run$|:_engine_run_backward$|nn/modules/module\.py:_call_impl$")
_PLUMBING = frozenset({"wrapper", "wrapped_fn", "wrapped_func", "inner", "decorate_context", "__call__", "__exit__"})
_CALLS = (
    ("connectors/signal_connector.py", "", SIGNAL),
    ("logger_connector/result.py", "", "self.log(..., sync_dist=True)"),
    ("torchmetrics/metric.py", "", "a metric's compute()"),
    ("trainer/trainer.py", "save_checkpoint", "trainer.save_checkpoint()"),
    ("trainer/trainer.py", "log_dir", "trainer.log_dir"),
    ("fabric/fabric.py", "save", "fabric.save()"),
    ("fabric/fabric.py", "load", "fabric.load()"),
)


def walk(frame: FrameType | None) -> list[Frame]:
    """Innermost first."""
    frames: list[Frame] = []
    while frame is not None and len(frames) < 200:
        frames.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return frames


def show(frame: Frame) -> str:
    return f"{frame[0][-300:]}:{frame[1]} in {frame[2][:100]}"


def own(frames: Sequence[Frame], most: int = 3) -> tuple[str, ...]:
    """The user's frames; where all of the program is installed, the ones outside the frameworks."""
    chosen = [frame for frame in frames if _owner(frame[0]) == "user"]
    installed = [frame for frame in frames if _owner(frame[0]) == "library"]
    if not chosen or (installed and len(chosen) == 1 and chosen[0][2] == "<module>" and _drives(frames, installed)):
        chosen = installed + chosen
    return tuple(map(show, chosen[:most]))


def in_debugger(frames: Sequence[Frame]) -> bool:
    return any(name == "interaction" and "db" in path or name == "do_wait_suspend" for path, _, name in frames)  # noqa: RUF021


def is_saving(frames: Sequence[Frame]) -> bool:
    return any(name == "save" and path.endswith("serialization.py") for path, _, name in frames)


def failure_of(error: BaseException) -> Failure:
    frames = [(item.filename, item.lineno or 0, item.name) for item in traceback.extract_tb(error.__traceback__)]
    lines = traceback.format_exception_only(type(error), error)
    summary = next((line for line in lines if not line.startswith(" ")), "").strip().partition("\n")[0]
    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    return Failure(summary[:400], own(frames[::-1]), text if len(text) < 16000 else f"{text[:4000]}...{text[-12000:]}")


def site(op: str, frames: Sequence[Frame], shape: str = "", nbytes: int | None = None) -> Site:
    if not frames:
        return Site(op, shape, nbytes)
    places = ";".join(f"{os.path.basename(path)}:{line}" for path, line, _ in frames if not _is_wrapper(path))
    users = [frame for frame in frames if _owner(frame[0]) != "framework"]
    called = frames[: frames.index(users[0])] if users else frames
    return Site(
        op=op,
        shape=shape,
        nbytes=nbytes,
        key=hashlib.blake2s(places.encode(errors="replace"), digest_size=5).hexdigest(),
        frames=own(frames),
        via=_via(called),
        conditional=any(_under_rank_test(path, line) for path, line, _ in users)
        or any(path.endswith("rank_zero.py") for path, _, _ in frames),
    )


def _is_wrapper(path: str) -> bool:
    """These frames come and go with sampling, and with the guard's own state."""
    return path.replace("\\", "/").endswith(("/compat/patches.py", "/probes/step_hooks.py"))


def _via(called: Sequence[Frame]) -> str:
    """The name of what the user's innermost frame called, unless it is the routine of a step."""
    paths = [(path.replace("\\", "/"), name) for path, _, name in called]
    routine = any(_ROUTINE.search(f"{path}:{name}") for path, name in paths)
    for suffix, function, name in _CALLS:
        if (not function or not routine) and any(p.endswith(suffix) and function in ("", n) for p, n in paths):
            return name
    names = [name for _, name in paths if name not in _PLUMBING]
    return "" if routine or not names else f"{names[-1]}()"


def _drives(frames: Sequence[Frame], installed: Sequence[Frame]) -> bool:
    """Whether an installed program runs the training, and the user's script only starts it."""
    outermost = frames.index(installed[-1])
    return any("lightning" in path and _owner(path) == "framework" for path, _, _ in frames[:outermost])


@functools.lru_cache(maxsize=4096)
def _owner(path: str) -> Literal["user", "library", "framework"]:
    path = path.replace("\\", "/")
    if path.startswith(_PACKAGE + "/"):
        return "user" if path.startswith(f"{_PACKAGE}/demo/") else "framework"
    if "-packages/" in path:
        return "framework" if _FRAMEWORKS.search(path) else "library"
    return "framework" if path.startswith((_STDLIB + "/", "<frozen", "<string>")) else "user"


@functools.lru_cache(maxsize=1024)
def _under_rank_test(path: str, line: int) -> bool:
    return any(first <= line <= last for first, last in _rank_branches(path))


@functools.lru_cache(maxsize=64)
def _rank_branches(path: str) -> list[tuple[int, int]]:
    try:
        tree = ast.parse("".join(linecache.getlines(path)))
    except (SyntaxError, ValueError):
        return []
    tests = (node for node in ast.walk(tree) if isinstance(node, ast.If) and _RANK_TEST.search(ast.unparse(node.test)))
    return [(node.body[0].lineno, node.end_lineno or 0) for node in tests]
