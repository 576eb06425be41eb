"""Name collectives as the user knows them, and tell which can pair with which."""

from __future__ import annotations

from collections.abc import Iterable

from lightning_collguard._internals.protocol.messages import Site, Wait

_FAMILIES = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all", "broadcast", "barrier", "gather", "scatter")
_SAME_SIZE = ("all_reduce", "all_reduce_barrier", "broadcast", "_all_gather_base", "_reduce_scatter_base")


def label(op: str) -> str:
    """Return the name that the user knows. NCCL records a barrier as ``all_reduce_barrier``."""
    return "barrier" if op == "all_reduce_barrier" else _family(op) or op.split(" ")[0]


def is_point_to_point(op: str) -> bool:
    """Return whether ``op`` is, or may be, a send or a receive."""
    return op.startswith(("send", "recv", "coalesced", "wait"))


def can_pair(operations: Iterable[Wait | Site], *, even_gathers: bool = False) -> bool:
    """Return whether these calls can be one collective. ``False`` is certain: an unknown name pairs with anything.

    ``even_gathers`` is for gloo, whose ``all_gather`` takes one size only. NCCL's takes any.
    """
    same_size = (*_SAME_SIZE, "all_gather") if even_gathers else _SAME_SIZE
    families, sizes = set(), set()
    for operation in operations:
        families.add(_family(operation.op))
        sizes.add(operation.nbytes if operation.op in same_size else None)
    return len(families - {None}) <= 1 and len(sizes - {None}) <= 1


def _family(op: str) -> str | None:
    if op.endswith("_oop") or op == "monitored_barrier":  # _oop: the parts of an uneven gather or scatter
        return None
    name = op.replace("allreduce", "all_reduce").replace("allgather", "all_gather")
    return "reduce" if name == "reduce" else next((family for family in _FAMILIES if family in name), None)
