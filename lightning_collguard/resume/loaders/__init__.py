"""Holds all that is particular to one data library, in one module for each. None of them imports its library.

To support another library's loader, subclass ``Adapter`` and add the subclass to ``_ADAPTERS``.
"""

from __future__ import annotations

from lightning_collguard.resume.loaders.adapter import Adapter
from lightning_collguard.resume.loaders.litdata import LitDataAdapter
from lightning_collguard.resume.loaders.torchdata import TorchDataAdapter

_ADAPTERS = (LitDataAdapter, TorchDataAdapter, Adapter)


def adapter_for(loader: object) -> Adapter:
    """Return the adapter for ``loader``'s library. The base class serves any other iterable."""
    return next(adapter(loader) for adapter in _ADAPTERS if adapter.handles(loader))
