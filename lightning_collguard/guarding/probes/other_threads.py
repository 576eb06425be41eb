"""Tells from their stacks which of the program's threads could call a collective, and which are saving."""

from __future__ import annotations

import os
import threading
from dataclasses import dataclass
from types import FrameType

from lightning_collguard._internals.compat import calls
from lightning_collguard._internals.compat.frames import current_frames
from lightning_collguard.guarding.probes import stacks

_SERVICE_MODULES = (
    "lightning_collguard.",
    "lightning.fabric.strategies.launchers.",
    "lightning_fabric.strategies.launchers.",
    "torch.utils.data.",
    "torch._inductor.",
    "torchdata.stateful_dataloader.",
    "litdata.",
    "multiprocessing.queues",
    "multiprocessing.resource_sharer",
    "concurrent.futures.process",
    "tqdm.",
    "rich.",
    "tensorboard",
    "wandb.",
    "sentry_sdk.",
    "mlflow.",
    "comet_ml.",
    "neptune",
    "ipykernel.",
    "IPython.",
    "zmq.",
)
"""A thread that runs only such a module's code never calls a collective."""
_SAVING_FUNCTIONS = {
    "torch": ("save",),
    "lightning": ("_atomic_save",),
    "lightning_fabric": ("_atomic_save",),
    "transformers": ("save_pretrained", "save_model"),
    "safetensors": ("save_file", "save_model"),
    "numpy": ("save", "_savez"),
    "joblib": ("dump",),
}
"""The functions that write a checkpoint, by package."""
_THREAD_WAITS = ("threading", "queue", "concurrent.futures._base")


@dataclass(frozen=True)
class ThreadView:
    """Holds one thread's innermost frame at one moment. Do not keep it: it keeps the frame's variables alive."""

    ident: int
    native_id: int
    frame: FrameType

    @property
    def is_saving(self) -> bool:
        """Whether it is writing a checkpoint, and not waiting for other ranks in the course of that."""
        return calls.blocking_call(self.frame) is None and any(map(_saves, stacks.outwards(self.frame)))

    @property
    def waits_for_a_thread(self) -> bool:
        """Whether it is in a ``join``, or waits for a queue, an event or a future."""
        return _module(self.frame) in _THREAD_WAITS


def program_threads() -> dict[int, ThreadView]:
    """Return the threads that may run the program's own code, by identifier.

    That leaves out the guard's threads, those of progress bars, loggers and loaders, and idle workers of a pool, which
    get work only from another thread.
    """
    frames, found = current_frames(), {}
    for thread in threading.enumerate():
        frame = calls.skip_wrappers(frames.get(thread.ident or 0))
        native = type(thread).__name__ == "_DummyThread"  # autograd's or gloo's, running a Python hook
        if frame is not None and thread.ident and not native and not _is_service(thread, frame):
            # After a fork, the main thread's `native_id` is still the parent's. On Linux it is the process's id.
            native_id = os.getpid() if thread is threading.main_thread() else thread.native_id or 0
            found[thread.ident] = ThreadView(thread.ident, native_id, frame)
    return found


def _is_service(thread: threading.Thread, frame: FrameType) -> bool:
    if thread.name.startswith("collguard-") or thread.name == "fsspecIO":
        return True
    if (_module(frame), frame.f_code.co_name) == ("concurrent.futures.thread", "_worker"):
        return True
    frames = [each for each in stacks.outwards(frame) if _module(each) != "threading"]
    if thread is threading.main_thread():
        return not frames  # the script has ended, and Python is joining the other threads
    if any(stacks.owner(each.f_code.co_filename) is stacks.Owner.USER for each in frames):
        return False
    return bool(frames) and _module(frames[-1]).startswith(_SERVICE_MODULES)


def _saves(frame: FrameType) -> bool:
    module, name = _module(frame), frame.f_code.co_name
    if module.startswith("torch.distributed.checkpoint."):
        return "save" in name or "write" in name
    # The first is the name in Lightning's interface for plugins.
    return name == "save_checkpoint" or name in _SAVING_FUNCTIONS.get(module.partition(".")[0], ())


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
