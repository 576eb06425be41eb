"""Shorten a traceback to the user's own frames and the error."""

from __future__ import annotations

import re

_FRAME = re.compile(r'  File "(?P<path>.*)", line \d+')
_FRAMEWORK = re.compile(
    r"-packages/(?P<package>torch|torchmetrics|torchdata|lightning\w*|pytorch_lightning|fsspec|tqdm|wrapt)/"
    r"|/(?P<guard>lightning_collguard)/(?!tools/demo/)"
    r"|/lib/python3\.\d+\w?/(?!(site|dist)-packages/)|^<frozen "
)


def fold(traceback: str) -> list[str]:
    """Return the lines of ``traceback``, with each run of frames in torch, Lightning and the like folded into one."""
    lines: list[str] = []
    folded: list[str] = []
    hiding = False
    for line in traceback.splitlines():
        frame = _FRAME.match(line)
        if frame and (library := _FRAMEWORK.search(frame["path"].replace("\\", "/"))):
            folded.append(library["package"] or library["guard"] or "Python")
            hiding = True
        elif frame or not (hiding and line.startswith("    ")):
            lines += [*_describe(folded), line]
            folded, hiding = [], False
    return [*lines, *_describe(folded)]


def _describe(packages: list[str]) -> list[str]:
    if not packages:
        return []
    return [f"  ... {len(packages)} frame{'s' * (len(packages) > 1)} in {', '.join(dict.fromkeys(packages))}"]
