"""Parse the doctor's ``--mesh`` argument, and lay out the groups of ranks that it describes."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

import numpy as np

WORLD = "world"
"""The name under which the group of all ranks is listed beside a mesh's dimensions."""

Layout = list[list[int]]
"""The groups along one dimension of a mesh, each as its ranks."""


def parse_mesh(text: str) -> dict[str, int]:
    """Parse ``2x4``, ``2,4`` or ``dp=2,tp=4`` into each dimension's size, outermost first. Raises ``ValueError``."""
    mesh: dict[str, int] = {}
    for index, part in enumerate(re.split(r",|(?<=\d)\s*[xX]", text)):
        match = re.fullmatch(r"\s*(?:(?P<name>\w+)\s*=\s*)?(?P<size>[1-9]\d*)\s*", part)
        if not match or match["name"] in (*mesh, WORLD):
            raise ValueError(f"--mesh takes sizes such as 2x4 or dp=2,tp=4, with no name twice; got {text!r}")
        mesh[match["name"] or f"dimension {index}"] = int(match["size"])
    return mesh


def groups_of(mesh: Mapping[str, int], world_size: int) -> dict[str, Layout]:
    """Return the world and each dimension's groups, as ``init_device_mesh`` lays them out. Raises ``ValueError``."""
    shape = tuple(mesh.values())
    if mesh and math.prod(shape) != world_size:
        raise ValueError(
            f"the mesh {'x'.join(map(str, shape))} has {math.prod(shape)} ranks, and the job has {world_size}"
        )
    layouts = {WORLD: [list(range(world_size))]}
    for axis, (name, size) in enumerate(mesh.items()):
        if size > 1:
            grid = np.arange(world_size).reshape(shape)
            layouts[name] = np.moveaxis(grid, axis, -1).reshape(-1, size).tolist()
    return layouts
