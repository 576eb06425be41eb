"""Turns stacks into what reports show: the user's own frames first, and no local variables."""

from __future__ import annotations

import functools
import os
import re
import sysconfig
import traceback
from collections.abc import Iterator, Sequence
from enum import Enum
from pathlib import Path
from types import FrameType

from lightning_collguard._internals.compat import backends
from lightning_collguard._internals.compat.flight_recorder import Frame
from lightning_collguard._internals.protocol.messages import ErrorFate, Failure
from lightning_collguard._internals.utils.secrets import redact

_MAX_FRAMES = 200
_MAX_TRACEBACK = 16000
_FRAMEWORKS = re.compile(
    r"-packages/(torch|torchmetrics|torchdata|lightning\w*|pytorch_lightning|fsspec|tqdm|typing_extensions\.py)(/|$)"
)
_DEBUGGER_PROMPTS = {
    ("pdb.py", "interaction"),
    ("pdbpp.py", "interaction"),
    ("debugger.py", "interaction"),  # IPython's and pudb's
    ("pydevd.py", "do_wait_suspend"),
}
_PACKAGE = Path(__file__).parents[2].as_posix()
_STDLIB = sysconfig.get_paths()["stdlib"].replace("\\", "/")


class Owner(Enum):
    """Says whose code a file is."""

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


def where_raised(error: BaseException) -> list[Frame]:
    """Return the whole stack at which ``error`` was raised, innermost first."""
    start = error.__traceback__
    return [*reversed(_traceback_frames(error)), *walk(start.tb_frame.f_back if start else None)]


def _traceback_frames(error: BaseException) -> list[Frame]:
    """Return the frames that ``error`` has passed through, outermost first."""
    return [(f.f_code.co_filename, line or 0, f.f_code.co_name) for f, line in traceback.walk_tb(error.__traceback__)]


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
    places = {(os.path.basename(path), name) for path, _, name in frames}
    return not places.isdisjoint(_DEBUGGER_PROMPTS)


def failure_of(error: BaseException, fate: ErrorFate = ErrorFate.PENDING, *, with_source: bool = True) -> Failure:
    """Describe ``error`` for the other ranks.

    Args:
        error: The exception.
        fate: What has become of it.
        with_source: Quote the lines of code. That reads files, which may block.
    """
    frames = _traceback_frames(error)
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
    summary, text = redact(summary), redact(text)  # before they are cut short, which could hide a secret's shape
    if len(text) > _MAX_TRACEBACK:
        text = f"{text[: _MAX_TRACEBACK // 4]}...{text[-3 * _MAX_TRACEBACK // 4 :]}"
    from_collective, own = backends.is_backend_error(error), user_frames(frames[::-1])
    if from_collective and not own and error.__traceback__ is not None:  # it has yet to come up to the user's line
        own = user_frames(walk(error.__traceback__.tb_frame.f_back))
    return Failure(summary[:400], own, text, fate, from_collective)


def is_ours(path: str) -> bool:
    """Whether the file at ``path`` is one of this package's."""
    return path.replace("\\", "/").startswith(_PACKAGE + "/")


@functools.lru_cache(maxsize=4096)
def owner(path: str) -> Owner:
    """Return whose code the file at ``path`` is."""
    path = path.replace("\\", "/")
    if is_ours(path):
        return Owner.USER if path.startswith(f"{_PACKAGE}/tools/demo/") else Owner.FRAMEWORK
    if "-packages/" in path:
        return Owner.FRAMEWORK if _FRAMEWORKS.search(path) else Owner.LIBRARY
    return Owner.FRAMEWORK if path.startswith((_STDLIB + "/", "<frozen", "<string>")) else Owner.USER


def _runs_the_training(frames: Sequence[Frame], outermost_installed: Frame) -> bool:
    """Whether an installed program calls Lightning, so that the user's script only starts it."""
    inner = frames[: frames.index(outermost_installed)]
    return any("lightning" in path and owner(path) is Owner.FRAMEWORK for path, _, _ in inner)
