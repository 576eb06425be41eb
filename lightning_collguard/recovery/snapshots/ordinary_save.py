"""Runs a strategy's ordinary save, and takes what it would write in place of the disk.

Lightning's strategies write in three ways: through the ``CheckpointIO``, by ``torch.save``, and by
``torch.distributed.checkpoint.save``. Everything before those calls is Lightning's own code and the user's.
"""

from __future__ import annotations

import os
import secrets
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lightning_collguard._internals.compat import strategies
from lightning_collguard._internals.compat.patches import wrap
from lightning_collguard.recovery.checkpoints import sharded_format


@dataclass
class SavedState:
    """Holds what an ordinary save writes on one rank. Under DDP that is nothing, except on rank 0."""

    file: Any = None
    """The checkpoint if it is one file, or else all but its modules and optimizers."""
    uses_plugin: bool = False
    """The file goes through the strategy's ``CheckpointIO``."""
    shards: sharded_format.Shards | None = None
    """This rank's part of the modules and optimizers, if the checkpoint is a folder."""

    @property
    def is_empty(self) -> bool:
        return self.file is None and self.shards is None


class NotCapturedError(Exception):
    """The strategy has written its checkpoint in a way of its own."""


class _PluginStandIn:
    """Stands in for a ``CheckpointIO``, with another way to save."""

    def __init__(self, plugin: object, save: Callable[[Any, str], None]) -> None:
        self._plugin = plugin
        self._save = save

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plugin, name)

    def save_checkpoint(self, checkpoint: Any, path: str, storage_options: object = None) -> None:
        self._save(checkpoint, str(path))


@contextmanager
def saving_by(strategy: Any, save: Callable[[Any, str], None]) -> Iterator[None]:
    """Have the strategy call ``save(checkpoint, path)`` in place of its ``CheckpointIO``."""
    plugin = strategy._checkpoint_io
    strategy._checkpoint_io = _PluginStandIn(plugin, save)
    try:
        yield
    finally:
        strategy._checkpoint_io = plugin


def capture(strategy: Any, save: Callable[[str], None]) -> SavedState:
    """Call ``save(path)``, and return what it would have written there. The tensors are still the live ones.

    Every rank must call this, since gathering a state may take collectives.

    Raises:
        NotCapturedError: Something was written at that path after all.
    """
    state, thread = SavedState(), threading.get_ident()
    with ExitStack() as undo:
        folder = os.path.join(tempfile.gettempdir(), f"collguard-{secrets.token_hex(6)}")
        undo.callback(shutil.rmtree, folder, ignore_errors=True)
        path = os.path.join(folder, "snapshot.ckpt")

        def make_no_folder(original: Callable[..., None], name: object, *args: Any, **kwargs: Any) -> None:
            """The sharding strategies make the folder that they are given, which a full disk would refuse."""
            if str(name) not in (folder, path):
                original(name, *args, **kwargs)

        def by_plugin(checkpoint: Any, _: str) -> None:
            state.file, state.uses_plugin = checkpoint, True

        def by_torch(original: Callable[..., None], obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
            if isinstance(f, os.PathLike | str) and str(f) in (path, os.path.join(path, sharded_format.REST_FILE)):
                state.file = obj
            else:
                original(obj, f, *args, **kwargs)

        def by_shards(original: Callable[..., object], state_dict: Any, *args: Any, **kwargs: Any) -> object:
            if str(kwargs.get("checkpoint_id")) != path:
                return original(state_dict, *args, **kwargs)
            state.shards = sharded_format.local_shards(state_dict)
            return None

        def keep_own_path(original: Callable[..., object], obj: object, *args: Any, **kwargs: Any) -> object:
            return obj if obj is path else original(obj, *args, **kwargs)

        def stay_on_device(original: Callable[..., object], state_dict: object, **kwargs: Any) -> object:
            return state_dict if threading.get_ident() == thread else original(state_dict, **kwargs)

        undo.enter_context(saving_by(strategy, by_plugin))
        if strategies.shards_model(strategy):
            import torch.distributed.checkpoint as dcp
            from torch.distributed.checkpoint import state_dict as dcp_state_dict

            undo.callback(wrap(Path, "mkdir", make_no_folder))
            undo.callback(wrap(torch, "save", by_torch))
            undo.callback(wrap(dcp, "save", by_shards))
            undo.callback(wrap(strategy, "broadcast", keep_own_path))
            # torch would copy each shard to memory that is not pinned, which takes seven times as long as our one copy.
            undo.callback(wrap(dcp_state_dict, "_offload_state_dict_to_cpu", stay_on_device))
        save(path)
        if any(names for _, _, names in os.walk(folder)) or (strategy.is_global_zero and state.file is None):
            raise NotCapturedError(f"{type(strategy).__name__} writes its checkpoints in a way of its own")
    return state


class HookOutput:
    """Notices a save hook that prints or writes files. Calling it for each snapshot would do that far too often.

    A hook is noisy once it has written in two saves in a row. One write proves nothing: a signal's handler, a first
    import or a finalizer may write on the same thread. Nothing is seen on a system that does not count those writes.
    """

    def __init__(self) -> None:
        self.has_raised = False
        self._writers: set[str] = set()
        self._earlier_writers: set[str] = set()

    @property
    def noisy_hook(self) -> str:
        """The name of a hook that has written in this save and in the one before; empty if none has."""
        return min(self._writers & self._earlier_writers, default="")

    def begin_save(self) -> None:
        self.has_raised = False
        self._earlier_writers, self._writers = self._writers, set()

    @contextmanager
    def watch(self, hook: str) -> Iterator[None]:
        """Note whether this thread writes anything during the block, which runs ``hook``."""
        before = _bytes_written()
        self.has_raised = True
        yield
        self.has_raised = False
        if _bytes_written() != before:
            self._writers.add(hook)


def _bytes_written() -> str:
    """Return the kernel's count of this thread's writes to files, pipes and terminals. It leaves out ``send``."""
    with suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()
        sys.stderr.flush()
    with suppress(OSError, IndexError):
        return Path("/proc/thread-self/io").read_text().splitlines()[1]
    return ""
