"""Handles what is special about Fabric's, torchdata's and litdata's loaders, without importing those packages."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Protocol, TypeGuard

from lightning_collguard.compat import lightning_packages
from lightning_collguard.utils.classes import is_a

if TYPE_CHECKING:
    import torch
    from lightning.fabric.wrappers import _FabricDataLoader
    from lightning.pytorch.utilities import CombinedLoader


class StatefulLoader(Iterable[Any], Protocol):
    """Any loader that can save and load its place."""

    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> None: ...


class _LitDataLoader(StatefulLoader, Protocol):
    """litdata's ``StreamingDataLoader``."""

    restore: bool
    """A state has been loaded, and the next pass goes on from it."""
    current_epoch: int
    batch_size: int | None
    dataset: Any


class _TorchDataLoader(StatefulLoader, Protocol):
    """torchdata's ``StatefulDataLoader``."""

    next_iter_state: dict[str, Any] | None
    """The state that has been loaded, until the next pass begins."""


def is_stateful(loader: object) -> TypeGuard[StatefulLoader]:
    return callable(getattr(loader, "state_dict", None)) and callable(getattr(loader, "load_state_dict", None))


def is_litdata(loader: object) -> TypeGuard[_LitDataLoader]:
    return is_a(loader, "StreamingDataLoader") and hasattr(loader, "restore")


def _is_torchdata(loader: object) -> TypeGuard[_TorchDataLoader]:
    return hasattr(loader, "next_iter_state")


def _is_fabric(loader: object) -> TypeGuard[_FabricDataLoader]:
    return is_a(loader, "_FabricDataLoader")


def _is_combined(loader: object) -> TypeGuard[CombinedLoader]:
    return is_a(loader, "CombinedLoader")


def tells_if_restored(loader: object) -> bool:
    """Whether :func:`restored_batches` can see that a state has been loaded into ``loader``."""
    return is_litdata(loader) or _is_torchdata(loader)


def restored_batches(loader: object) -> int | None:
    """Return how far into an epoch the state that was just loaded stands.

    ``None``: none was loaded, its epoch is over, or the loader does not tell.
    """
    if is_litdata(loader):
        if not loader.restore:
            return None
        samples = loader.state_dict().get("num_samples_yielded", 0)
        if isinstance(samples, dict):  # a combined dataset counts per worker and part
            samples = sum(map(sum, samples.values()))
        return int(samples // (loader.batch_size or 1))
    state = loader.next_iter_state if _is_torchdata(loader) else None
    if not state or state.get("_iterator_finished"):
        return None
    if "_snapshot" in state:  # with workers
        return int(state["_snapshot"]["_snapshot_step"] + state["_steps_since_snapshot"])
    return int(state["_num_yielded"])


def resumes_elastically(loader: object) -> bool:
    """Whether litdata is about to share out the rest of an epoch anew, as for another number of ranks or workers."""
    if not is_litdata(loader) or not loader.restore:
        return False
    counts_its_lanes = getattr(loader, "_restored_elastic_state", None) is not None
    return counts_its_lanes or getattr(loader.dataset, "_elastic_drop_first", None) is not None


def holds_for_all_ranks(loader: object, state: Any) -> bool:
    """Whether ``state`` is a litdata state that any rank of any number of ranks can load."""
    return is_litdata(loader) and "sample_in_epoch" in state.get("dataset", ())


def at_next_pass(state: Any) -> object:
    """Return a state that :func:`holds_for_all_ranks`, as it would be once the next pass has begun.

    Until its first fetch, litdata shows the previous pass, or none.
    """
    dataset = {name: value for name, value in state["dataset"].items() if name != "resume_mode"}
    counts = {"current_epoch": state["current_epoch"] + 1, "num_samples_yielded": 0}
    dataset |= {f"initial_{name}": dataset[name] for name in ("world_size", "num_workers", "batch_size")}
    dataset |= {**counts, "sample_in_epoch": 0, "num_canonical_nodes": dataset["world_size"]}
    return {**state, **counts, "dataset": dataset}


def moved_on(state: Any, batches: int) -> object:
    """Return a state that :func:`holds_for_all_ranks`, as it would be ``batches`` batches later."""
    dataset = dict(state["dataset"])
    samples = batches * dataset["batch_size"]
    dataset["num_samples_yielded"] += samples
    dataset["sample_in_epoch"] += samples * dataset["world_size"]
    done = dataset["num_samples_yielded"] // dataset["batch_size"]
    counts = {
        "num_samples_yielded": dataset["num_samples_yielded"],
        "latest_worker_idx": (done - 1) % dataset["num_workers"],
    }
    return {**state, "dataset": dataset, **counts}


def load_state(loader: StatefulLoader, state: Any) -> None:
    """Load ``state``, in such a way that the loader's later states can be loaded too.

    litdata's ``state_dict()`` overwrites the state that it has loaded, and with it the marks of an elastic resume.
    """
    loader.load_state_dict(state)
    if is_litdata(loader) and _is_litdata_stream(loader.dataset) and loader.dataset._state_dict:
        # It ignores set_epoch() while it holds a state, so its later states would all name the first epoch.
        loader.dataset.current_epoch = loader.dataset._state_dict["current_epoch"]
    if not resumes_elastically(loader) or not holds_for_all_ranks(loader, state):
        return
    lit: Any = loader
    saved = lit.dataset._state_dict
    now = (lit.dataset.distributed_env.world_size, lit.num_workers or 1, lit.batch_size)
    if (saved["world_size"], saved["num_workers"], saved["batch_size"]) == now:  # a later state of such a resume
        lit._num_samples_yielded_streaming = saved["num_samples_yielded"]
        lit.dataset._elastic_drop_first = saved["sample_in_epoch"] - saved["num_samples_yielded"] * saved["world_size"]
        lit._latest_worker_idx = state["latest_worker_idx"] + 1 if saved["num_samples_yielded"] else 0
        for _ in range(lit._latest_worker_idx):
            next(lit._worker_idx_iter)
    saved["resume_mode"] = "elastic"
    loader.state_dict()


def forget_stream_state(dataset: Any) -> None:
    """Have a litdata stream begin its next pass afresh. It keeps a loaded state until a pass is exhausted."""
    if _is_litdata_stream(dataset):
        dataset.reset_state_dict()


def keep_own_epoch(dataset: Any) -> None:
    """In a persistent worker, have a restored litdata stream shuffle by the worker's count of epochs.

    That count falls behind the loader's when epochs are cut short, and a state holds only the loader's.
    """
    if _is_litdata_stream(dataset) and dataset._state_dict:
        dataset._state_dict["current_epoch"] = dataset.current_epoch


def _is_litdata_stream(dataset: object) -> bool:
    return is_a(dataset, "StreamingDataset") and hasattr(dataset, "reset_state_dict")


def exhausted_workers(loader: object) -> list[int]:
    """Return the workers that had run out in the state just loaded. torchdata would start their streams again."""
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        state = loader.next_iter_state if _is_torchdata(loader) else None
        if state and not state["_iterator_finished"]:
            workers = state["_snapshot"]["_worker_snapshots"].values()
            return [worker["worker_id"] for worker in workers if worker["fetcher_state"]["fetcher_ended"]]
    return []


def forget_restore(loader: object) -> None:
    """Make a litdata loader's next pass a new epoch.

    litdata does this only when a pass is exhausted, and a Trainer never exhausts a loader that has a length.
    """
    if is_litdata(loader):
        loader.restore = False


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
    set_sampler_epoch(loader._dataloader, loader._num_iter_calls)
    loader._num_iter_calls += 1
    device = loader._device
    if device is None:
        return loader._dataloader, None
    move = lightning_packages.in_use(lightning_packages.FABRICS, "utilities").move_data_to_device
    return loader._dataloader, lambda batch: move(batch, device)


def set_sampler_epoch(loader: object, epoch: int) -> None:
    """Call ``set_epoch`` on the loader's samplers, as Lightning does before each epoch."""
    _call_set_epoch([getattr(loader, "sampler", None), _inner_sampler(loader)], epoch)


def set_every_epoch(loader: object, epoch: int) -> bool:
    """Tell each part of ``loader`` that counts epochs which one begins. Return whether it has any such part."""
    if is_litdata(loader):
        if not loader.restore:
            loader.current_epoch = epoch  # it counts from 1, and adds 1 as a pass begins
        return True
    if _is_combined(loader):
        counts_epochs = False
        for member in loader.flattened:
            if _is_fabric(member):
                member._num_iter_calls = epoch
            counts_epochs |= set_every_epoch(member, epoch)
        return counts_epochs
    parts = [loader]
    for name in ("sampler", "batch_sampler", "dataset"):
        with suppress(Exception):
            parts.append(getattr(loader, name))
    return _call_set_epoch([*parts, _inner_sampler(loader)], epoch)


def _inner_sampler(loader: object) -> object:
    return getattr(getattr(loader, "batch_sampler", None), "sampler", None)


def _call_set_epoch(parts: list[Any], epoch: int) -> bool:
    """Call ``set_epoch`` once on each distinct part that has it. Return whether any has."""
    distinct = {id(part): part for part in parts if callable(getattr(part, "set_epoch", None))}
    for part in distinct.values():
        part.set_epoch(epoch)
    return bool(distinct)
