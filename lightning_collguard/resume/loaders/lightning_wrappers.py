"""Reaches through Fabric's wrapper around a loader, and through Lightning's ``CombinedLoader``."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeGuard

from lightning_collguard._internals.compat import lightning_packages
from lightning_collguard._internals.utils.classes import is_a
from lightning_collguard.resume.loaders import adapter_for

if TYPE_CHECKING:
    import torch
    from lightning.fabric.wrappers import _FabricDataLoader


def _is_fabric(loader: object) -> TypeGuard[_FabricDataLoader]:
    return is_a(loader, "_FabricDataLoader")


def inside_fabric(loader: Iterable[Any]) -> Iterable[Any]:
    """Return the loader inside Fabric's wrapper. Any other loader is returned as it is."""
    return loader._dataloader if _is_fabric(loader) else loader


def replace_inside_fabric(wrapper: Any, loader: Iterable[Any]) -> Any:
    """Make Fabric's ``wrapper`` iterate over ``loader``, and return it."""
    wrapper._dataloader = loader
    return wrapper


def fabric_device(loader: object) -> torch.device | None:
    """Return the device to which Fabric's wrapper moves the batches, if ``loader`` is one that does."""
    return loader._device if _is_fabric(loader) else None


def unwrap_fabric(loader: Iterable[Any], epoch: int | None) -> tuple[Iterable[Any], Callable[[Any], Any] | None]:
    """Begin a pass as Fabric's wrapper would. Return the loader inside it, and what moves a batch to the device.

    Any other loader is returned as it is. ``epoch`` sets the wrapper's own count of epochs, which Fabric never saves.
    """
    if not _is_fabric(loader):
        return loader, None
    if epoch is not None:
        loader._num_iter_calls = epoch
    adapter_for(loader._dataloader).set_sampler_epoch(loader._num_iter_calls)
    loader._num_iter_calls += 1
    device = loader._device
    if device is None:
        return loader._dataloader, None
    move = lightning_packages.in_use(lightning_packages.FABRICS, "utilities").move_data_to_device
    return loader._dataloader, lambda batch: move(batch, device)


def set_every_epoch(loader: Any, epoch: int) -> bool:
    """Set the epoch of a loader, or of each in a ``CombinedLoader``. Return whether any part of it counts epochs."""
    if not is_a(loader, "CombinedLoader"):
        return adapter_for(loader).set_epoch(epoch)
    counts_epochs = False
    for member in loader.flattened:
        if _is_fabric(member):
            member._num_iter_calls = epoch
        counts_epochs |= set_every_epoch(member, epoch)
    return counts_epochs
