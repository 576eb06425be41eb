"""Adapts litdata's ``StreamingDataLoader``, whose state is the same on all ranks, and fits any number of them."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from lightning_collguard._internals.utils.classes import is_a
from lightning_collguard.resume.loaders.adapter import Adapter
from lightning_collguard.resume.position import LoaderShape


class LitDataAdapter(Adapter):
    """Serves litdata's loader, whose ``restore`` says that the next pass goes on from a state that was loaded."""

    shows_loaded_state = True
    state_is_alike_on_all_ranks = True

    @staticmethod
    def handles(loader: object) -> bool:
        return is_a(loader, "StreamingDataLoader") and hasattr(loader, "restore")

    def shape(self) -> LoaderShape:
        with suppress(Exception):
            len(self.loader)  # this tells the dataset the batch size, on which its own length depends
        return super().shape()

    def set_epoch(self, epoch: int) -> bool:
        if not self.loader.restore:
            self.loader.current_epoch = epoch  # it counts from 1, and adds 1 as a pass begins
        return True

    def fits_any_world_size(self, state: Any) -> bool:
        return "sample_in_epoch" in state.get("dataset", ())

    def advance(self, state: Any, batches: int, *, begins_pass: bool) -> object:
        """Add the batches to the state's counts. Loading them would not do: other ranks would get other samples."""
        dataset = dict(state["dataset"])
        if begins_pass:  # until its first fetch, litdata shows the previous pass, or none
            state = {**state, "current_epoch": state["current_epoch"] + 1}
            dataset.pop("resume_mode", None)
            dataset |= {f"initial_{name}": dataset[name] for name in ("world_size", "num_workers", "batch_size")}
            dataset |= {"current_epoch": state["current_epoch"], "num_canonical_nodes": dataset["world_size"]}
            dataset["num_samples_yielded"] = dataset["sample_in_epoch"] = 0
        samples = batches * dataset["batch_size"]
        dataset["num_samples_yielded"] += samples
        dataset["sample_in_epoch"] += samples * dataset["world_size"]
        done = dataset["num_samples_yielded"] // dataset["batch_size"]
        return {
            **state,
            "dataset": dataset,
            "num_samples_yielded": dataset["num_samples_yielded"],
            "latest_worker_idx": (done - 1) % dataset["num_workers"],
        }

    def load_state(self, state: Any) -> None:
        """Load ``state``, in such a way that the loader's later states can be loaded too.

        litdata's ``state_dict()`` overwrites the state that it has loaded, and with it the marks of an elastic resume.
        """
        loader, dataset = self.loader, self.loader.dataset
        loader.load_state_dict(state)
        if _is_stream(dataset) and dataset._state_dict:
            # It ignores set_epoch() while it holds a state, so its later states would all name the first epoch.
            dataset.current_epoch = dataset._state_dict["current_epoch"]
        if not self._resumes_elastically() or not self.fits_any_world_size(state):
            return
        saved = dataset._state_dict
        now = (dataset.distributed_env.world_size, loader.num_workers or 1, loader.batch_size)
        if (saved["world_size"], saved["num_workers"], saved["batch_size"]) == now:  # a later state of such a resume
            loader._num_samples_yielded_streaming = saved["num_samples_yielded"]
            dataset._elastic_drop_first = saved["sample_in_epoch"] - saved["num_samples_yielded"] * saved["world_size"]
            loader._latest_worker_idx = state["latest_worker_idx"] + 1 if saved["num_samples_yielded"] else 0
            for _ in range(loader._latest_worker_idx):
                next(loader._worker_idx_iter)
        saved["resume_mode"] = "elastic"
        loader.state_dict()

    def batches_in_loaded_state(self, claimed: int) -> int | None:
        if not self.loader.restore:
            return None
        if self._resumes_elastically():  # the user has counted the batches of another number of ranks
            return claimed
        samples = self.loader.state_dict().get("num_samples_yielded", 0)
        if isinstance(samples, dict):  # a combined dataset counts per worker and part
            samples = sum(map(sum, samples.values()))
        return int(samples // (self.loader.batch_size or 1))

    def end_restored_pass(self) -> None:
        """Clear ``restore``. litdata does so when a pass is exhausted, which a Trainer never does to this loader."""
        self.loader.restore = False

    def _resumes_elastically(self) -> bool:
        """Whether the rest of the epoch is about to be shared out anew, as for another number of ranks or workers."""
        marks = ((self.loader, "_restored_elastic_state"), (self.loader.dataset, "_elastic_drop_first"))
        return self.loader.restore and any(getattr(owner, name, None) is not None for owner, name in marks)


def forget_stream_state(dataset: Any) -> None:
    """Have a litdata stream begin its next pass afresh. It keeps a loaded state until a pass is exhausted."""
    if _is_stream(dataset):
        dataset.reset_state_dict()


def keep_own_epoch(dataset: Any) -> None:
    """In a persistent worker, have a restored litdata stream shuffle by the worker's count of epochs.

    That count falls behind the loader's when epochs are cut short, and a state holds only the loader's.
    """
    if _is_stream(dataset) and dataset._state_dict:
        dataset._state_dict["current_epoch"] = dataset.current_epoch


def _is_stream(dataset: object) -> bool:
    return is_a(dataset, "StreamingDataset") and hasattr(dataset, "reset_state_dict")
