"""Implements ``even_batches``, which ends a pass on all ranks together, with the rank that has the fewest batches.

Each rank fetches a few batches ahead, and for each starts an asynchronous ``all_reduce`` that says whether every rank
has it. That has long finished when the batch is due. It runs on the CPU in a gloo group of its own, so it waits for no
device, and does not change how the job's collectives pair.
"""

from __future__ import annotations

import copy
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from lightning_collguard._internals.compat import backends, process_groups
from lightning_collguard._internals.compat.patches import mixed_class
from lightning_collguard._internals.utils.classes import is_a
from lightning_collguard._internals.utils.log import log
from lightning_collguard._internals.utils.text import name_ranks
from lightning_collguard.guarding.probes import activity
from lightning_collguard.resume.index_skip import discard
from lightning_collguard.resume.loaders import lightning_wrappers, torch_loader, torchdata
from lightning_collguard.resume.position import Position

LoaderT = TypeVar("LoaderT", bound=Iterable[Any])
GetPosition = Callable[[], Position | None]

BATCHES_AHEAD = 2
MAX_COUNTED = 64
"""To count the batches that it drops, a rank reads on for at most this many."""

_END = object()
_UNSIZED = -1
_GLOO_TIMEOUT = 1800.0
_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup] = weakref.WeakKeyDictionary()
_SHORTEST = "_collguard_shortest"


def even_batches(loader: LoaderT) -> LoaderT:
    """Return ``loader`` in a form whose epochs end on all ranks together, with the rank that has the fewest batches.

    Every rank must call it, and must iterate over the result equally often. The start of an epoch waits for all ranks,
    and so does the first ``len()`` if there was no process group yet at this call. A step waits for no device,
    and adds no blocking collective. Rank 0 logs how many batches are dropped.
    With one rank it changes nothing.

    Args:
        loader: Any iterable. For a ``DataLoader``, the result is an instance of its class that shares its
            attributes. Wrap the result in a ``ResumableLoader``, and not the other way round.
    """
    _check(loader)
    inner = lightning_wrappers.inside_fabric(loader)
    if isinstance(inner, _Even):
        return loader
    if isinstance(inner, DataLoader):  # as a DataLoader it still gets Lightning's distributed sampler
        base: Any = type(inner)
        even: Any = _view_of(inner, mixed_class(_Even, base))
    else:
        even = _EvenIterable(inner)
    shortest = split(even)[1]
    assert shortest is not None
    shortest.length(inner)  # now, while all ranks are here, so that len() can be called on one
    if inner is loader:
        return cast(LoaderT, even)
    return lightning_wrappers.replace_inside_fabric(copy.copy(loader), even)


def split(loader: Iterable[Any]) -> tuple[Iterable[Any], ShortestRank | None]:
    """Return the loader that was passed to :func:`even_batches`, with ``None`` if there was no such call."""
    if not isinstance(loader, _Even):
        return loader, None
    shortest = vars(loader).setdefault(_SHORTEST, ShortestRank())
    if isinstance(loader, _EvenIterable):
        return loader.loader, shortest
    classes = type(loader).__mro__
    return _view_of(loader, classes[classes.index(_Even) + 1]), shortest


class _Even:
    """Evens out a ``DataLoader``'s epochs. This mixin needs no set-up, so Lightning can make the loader anew."""

    def __iter__(self) -> Iterator[Any]:
        loader, shortest = split(self)
        assert shortest is not None
        batches = iter(loader)
        return shortest.begin_pass(loader, batches) or batches

    def __len__(self) -> int:
        loader, shortest = split(self)
        assert shortest is not None
        length = shortest.length(loader)
        if length is None:
            raise TypeError("This loader has no len(), on this rank or on another.")
        return length

    def __bool__(self) -> bool:
        """Be true without asking for a length."""
        return True


class _EvenIterable(_Even):
    """Wraps any other iterable, and shows its attributes."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        if name == "loader" or name.startswith("__"):  # pickle looks for these before there is a loader
            raise AttributeError(name)
        return getattr(self.loader, name)


def _view_of(loader: object, cls: Any) -> Any:
    """Return an instance of ``cls`` that shares all its attributes with ``loader``."""
    view = object.__new__(cls)
    object.__setattr__(view, "__dict__", vars(loader))
    return view


def _check(loader: object) -> None:
    if not hasattr(loader, "__iter__") and not hasattr(loader, "__getitem__"):
        raise TypeError(f"even_batches() takes a loader or another iterable, got {loader!r}.")
    if is_a(loader, "ResumableLoader"):
        raise TypeError("even_batches() was given a ResumableLoader. Write ResumableLoader(even_batches(loader)).")
    members = loader.values() if isinstance(loader, Mapping) else loader if isinstance(loader, list | tuple) else ()
    if is_a(loader, "CombinedLoader") or isinstance(next(iter(members), None), DataLoader):
        raise TypeError("even_batches() takes one loader, and was given several. Call it on each of them.")


class ShortestRank:
    """Finds the rank with the fewest batches, for each pass over one loader. Its methods are collectives."""

    def __init__(self) -> None:
        self._lengths: list[int] | None = None
        """Each rank's length, as last agreed."""
        self._last_report = ""

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle as a new one, since the copy may be in another job."""
        return (ShortestRank, ())

    def length(self, loader: object) -> int | None:
        """Return the length of the shortest rank's loader, if all have one. Only the first call is a collective."""
        if not _has_other_ranks():
            return torch_loader.length(loader)
        if self._lengths is None:
            self._agree(loader)
        assert self._lengths is not None
        return None if _UNSIZED in self._lengths else min(self._lengths)

    def begin_pass(
        self, loader: object, batches: Iterator[Any], done: int = 0, get_position: GetPosition = lambda: None
    ) -> EvenPass | None:
        """Return an iterator over as many of ``batches`` as every rank has; ``None`` if there are no other ranks.

        Args:
            loader: Where they come from.
            batches: The rest of the pass.
            done: How many lie before those.
            get_position: Is called after each fetch. The iterator keeps the results with their batches.
        """
        if not _has_other_ranks():
            return None
        lengths, all_exact = self._agree(loader)
        if _UNSIZED not in lengths:  # now, because a Trainer never asks a loader that has a length for one more
            self.report(min(lengths), [length - min(lengths) for length in lengths])
        limit = min(lengths) if all_exact else None
        return EvenPass(self, batches, done, get_position, limit=limit, is_shortest=lengths[dist.get_rank()] == limit)

    def report(self, batches: int, dropped: Sequence[int], most: int | None = None) -> None:
        """Log how many batches the ranks drop, unless that is as before. A count of ``most`` means at least that."""
        longer = [rank for rank, count in enumerate(dropped) if count]
        if not longer or dist.get_rank():
            return
        shortest = [rank for rank, count in enumerate(dropped) if not count]
        total = f"{'at least ' if most in dropped else ''}{sum(dropped):,} batch{'' if sum(dropped) == 1 else 'es'}"
        message = (
            f"even_batches: the epoch ends after batch {batches:,}, the last on {name_ranks(shortest)}. "
            f"That drops {total} on {name_ranks(longer)}."
        )
        if message != self._last_report:
            self._last_report = message
            log(message)

    def _agree(self, loader: object) -> tuple[list[int], bool]:
        """Return each rank's length, and whether all of them can be relied on."""
        length = torch_loader.length(loader)
        lengths, exact = _from_each_rank(_UNSIZED if length is None else length, _has_exact_length(loader))
        self._lengths = lengths
        return lengths, all(exact) and _UNSIZED not in lengths


class _Fetched(NamedTuple):
    batch: object
    position: Position | None
    """``None`` if the loader had ended before, so that nothing was fetched."""
    all_have_it: torch.Tensor
    vote: dist.Work


class EvenPass(Iterator[Any]):
    """Yields the batches of one pass that all ranks have. With a ``limit`` that all know, it fetches nothing ahead."""

    def __init__(
        self,
        shortest: ShortestRank,
        batches: Iterator[Any],
        done: int,
        get_position: GetPosition,
        *,
        limit: int | None,
        is_shortest: bool,
    ) -> None:
        self.last_yielded: Position | None = None
        """The position after the batch that was last yielded, if that was fetched ahead."""
        self._shortest = shortest
        self._batches = batches
        self._done = done
        self._get_position = get_position
        self._limit = limit
        self._is_shortest = is_shortest
        self._ahead: deque[_Fetched] = deque()
        self._has_run_out = False
        self._is_over = False

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle as an empty iterator: a spawned worker may be handed a dataset that refers to the Trainer."""
        return (iter, ((),))

    @property
    def fetched_ahead(self) -> list[Position]:
        """The positions of the fetches that were made ahead, including one that found the loader's end."""
        return [fetched.position for fetched in self._ahead if fetched.position is not None]

    def __next__(self) -> Any:
        if self._is_over:
            raise StopIteration
        if self._limit is not None:
            return self._next_within(self._limit)
        while len(self._ahead) <= BATCHES_AHEAD:
            self.fetch_ahead()
        self._ahead[0].vote.wait()
        if not self._ahead[0].all_have_it.item():
            self._finish()
            raise StopIteration
        batch, self.last_yielded, _, _ = self._ahead.popleft()
        self._done += 1
        return batch

    def fetch_ahead(self) -> None:
        """Fetch one more batch, and tell the other ranks whether there was one."""
        if self._limit is not None:
            return
        batch, position = _END, None
        if not self._has_run_out:
            batch = next(self._batches, _END)
            position = self._get_position()
            self._has_run_out = batch is _END
        all_have_it = torch.tensor([batch is not _END], dtype=torch.int32, device="cpu")
        vote = dist.all_reduce(all_have_it, dist.ReduceOp.MIN, _group(), async_op=True)
        self._ahead.append(_Fetched(batch, position, all_have_it, vote))

    def release(self) -> None:
        """Yield nothing more, and let go of the loader's iterator."""
        self._is_over = True
        self._batches = iter(())
        self._ahead.clear()

    def _next_within(self, limit: int) -> Any:
        if self._done < limit:
            self._done += 1
            return next(self._batches)
        if self._is_shortest:  # its pass ends as it would have
            next(self._batches, None)
        self.release()
        raise StopIteration

    def _finish(self) -> None:
        dropped = sum(fetched.batch is not _END for fetched in self._ahead)
        if not self._has_run_out:  # this also lets a stream with few batches left reset itself for its next pass
            dropped += discard(self._batches, MAX_COUNTED - dropped)
        self.release()
        (counts,) = _from_each_rank(dropped)
        self._shortest.report(self._done, counts, most=MAX_COUNTED)


def _has_other_ranks() -> bool:
    return process_groups.initialized() and dist.get_world_size() > 1


def _has_exact_length(loader: object) -> bool:
    """Whether ``len(loader)`` is sure to be the number of its batches. A stream's or a custom sampler's is a guess."""
    if isinstance(loader, DataLoader) and (torch_loader.is_plain(loader) or torchdata.is_unchanged(loader)):
        if isinstance(loader.dataset, IterableDataset) or getattr(loader, "next_iter_state", None):
            return False
        return all(map(torch_loader.is_library_sampler, torch_loader.samplers_of(loader)))
    return type(loader) in (list, tuple, range)


def _from_each_rank(*values: int) -> list[list[int]]:
    """Return, for each of ``values``, what every rank passed in its place. This waits for all ranks."""
    table = torch.zeros(len(values), dist.get_world_size(), dtype=torch.int64, device="cpu")
    table[:, dist.get_rank()] = torch.tensor(values, dtype=torch.int64, device="cpu")
    dist.all_reduce(table, group=_group())
    return list(table.tolist())


def _group() -> dist.ProcessGroup:
    world = process_groups.world()
    if world not in _groups:
        # It must not give up on a slow rank before the job would. A guard sees to that by itself.
        longest = max((backend.get_timeout() or 0 for backend in backends.of_group(world)), default=0)
        timeout = timedelta(seconds=longest) if longest > _GLOO_TIMEOUT and not activity.current() else None
        _groups[world] = dist.new_group(backend="gloo", timeout=timeout)
    return _groups[world]
