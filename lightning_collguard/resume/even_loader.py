"""Implements ``even_batches``, which gives every rank the same number of batches in an epoch."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar, cast

from torch.utils.data import DataLoader

from lightning_collguard._internals.compat.patches import mixed_class
from lightning_collguard._internals.utils.classes import is_a
from lightning_collguard.resume.even_pass import ShortestRank
from lightning_collguard.resume.loaders import lightning_wrappers

LoaderT = TypeVar("LoaderT", bound=Iterable[Any])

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
