"""Describes a training loop written with Fabric to the supervisor, by way of the ``state`` that it saves."""

from __future__ import annotations

import re
from collections.abc import Mapping, MutableMapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
from torch.nn import Module
from torch.optim import Optimizer

from lightning_collguard._internals.compat import lightning_packages, strategies
from lightning_collguard._internals.store.gather import StoreGather, sole_member, this_member
from lightning_collguard._internals.utils.classes import is_a
from lightning_collguard._internals.utils.log import log
from lightning_collguard.recovery.fabric.flat_state import from_whole_containers, inner_names
from lightning_collguard.recovery.job import FORMAT, KEY, StateDict, WatchHook, read_entry
from lightning_collguard.recovery.run import description
from lightning_collguard.recovery.run.description import Description
from lightning_collguard.recovery.snapshots import finite
from lightning_collguard.recovery.snapshots.packing import Packed
from lightning_collguard.recovery.snapshots.updates import UpdateWatcher
from lightning_collguard.resume import even_loader, module_state, rng, serialization
from lightning_collguard.resume.loaders.adapter import is_stateful
from lightning_collguard.resume.loop.resumable_loader import ResumableLoader
from lightning_collguard.resume.saving import MAX_GATHER_SECONDS

if TYPE_CHECKING:
    from lightning.fabric import Fabric


_SETTINGS = re.compile(r"h(yper_?)?param(eter)?s|config|cfg|conf|args|options|settings")
"""The names in ``state`` that hold the run's hyper-parameters."""
_first_settings: WeakKeyDictionary[Optimizer, list[dict[str, Any]]] = WeakKeyDictionary()


class FabricJob:
    """Stands for a Fabric loop, as a :class:`~lightning_collguard.recovery.job.Job`."""

    is_stopping_early = False

    def __init__(self, fabric: Fabric, state: MutableMapping[str, Any]) -> None:
        self.step = 0
        """The loop's watcher advances this."""
        self.is_stepped_by_hand = False
        """The loop calls ``step()``, or did in the attempt that it resumes."""
        self.draws_before_fetch: bool | None = None
        """Such a loop draws random numbers between ``step()`` and its next fetch; ``None`` until that is known."""
        self.updates: UpdateWatcher | None = None
        self.loaders = [value for value in state.values() if isinstance(value, ResumableLoader)]
        self.has_optimizer = any(isinstance(value, Optimizer) for value in state.values())
        self.state = state
        self.strategy, self.loggers = fabric.strategy, fabric.loggers
        self._fabric = fabric
        self._gather = StoreGather("recover", this_member() if fabric.world_size > 1 else sole_member())
        self._unwrap = lightning_packages.in_use(lightning_packages.FABRICS, "wrappers")._unwrap_objects
        self._loaded: StateDict = {}
        self._saves = 0
        self._first_tensors = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
        """The tensors that ``state`` began with. The loop may update one in place, under a name of its own."""

    def describe(self) -> Description:
        """Describe the run, before a checkpoint is loaded."""
        loaders = [even_loader.split(loader.loader)[0] for loader in self.loaders]
        described = {**description.of_process(self._fabric.world_size), **description.of_loaders(loaders)}
        for name, value in self.state.items():
            if isinstance(value, Module):
                described.update(description.of_model(str(name), self._unwrap(value)))
            elif _SETTINGS.fullmatch(str(name)):
                described.update(description.of_hyperparameters(f"state[{name!r}]", value))
        for optimizer in self.optimizers():  # a second recover() in one process finds the rate that training has left
            _first_settings.setdefault(optimizer, [{**group, "params": None} for group in optimizer.param_groups])
        described.update(description.of_schedulers(each for each in self.state.values() if is_a(each, "LRScheduler")))
        return {**described, **description.of_optimizers(self.optimizers(), _first_settings.__getitem__)}

    def read(self, path: str, weights_only: bool) -> None:
        """Load a checkpoint's modules and optimizers, and keep the rest. Every rank must call this."""
        # Only these: the sharding strategies would replace a scheduler with its saved dict.
        own = self._unwrap({name: value for name, value in self.state.items() if _is_trained(value)})
        options: dict[str, Any] = strategies.load_options(self._fabric.load, weights_only)
        load = partial(self.strategy.load_checkpoint, path=path, strict=True, **options)
        inner = inner_names(self.state) & own.keys()
        try:
            self._loaded = load(state=own)
        except KeyError:
            if not inner:
                raise
            self._loaded = from_whole_containers(load(state={name: own[name] for name in own.keys() - inner}))
            if not inner <= self._loaded.keys():
                raise

    def load_rest(self, path: str) -> StateDict:
        """Put the rest of the checkpoint that has been read into ``state``, and return its entry."""
        rest, self._loaded = self._loaded, {}
        if missing := [name for name, value in self.state.items() if not _is_trained(value) and name not in rest]:
            raise KeyError(
                f"{path} lacks {', '.join(map(repr, missing))}, which state has. To resume from it, add "
                f"{'them' if missing[1:] else 'that'} to state after recover(); to start afresh, use another dirpath."
            )
        entry = read_entry(rest)
        for optimizer in self.optimizers():  # an attempt in this process may have failed after its backward pass
            optimizer.zero_grad()
        for name, saved in rest.items():
            current = self.state.get(name)
            if hasattr(current, "load_state_dict"):
                current.load_state_dict(saved)  # type: ignore[union-attr]
            elif isinstance(current, torch.Tensor) and isinstance(saved, torch.Tensor):
                is_in_place = name in entry.get("in_place", ()) or (current.is_leaf and current.requires_grad)
                if is_in_place and (current.shape, current.dtype) == (saved.shape, saved.dtype):
                    current.detach().copy_(saved.detach())  # the loop or an optimizer holds this very object
                else:
                    self.state[name] = saved.to(current.device)
            elif name != KEY and (name in self.state or not strategies.writes_by_itself(self.strategy)):
                self.state[name] = saved  # DeepSpeed adds entries of its own
        if entry.get("scaler") and (scaler := strategies.gradient_scaler(self.strategy)):
            scaler.load_state_dict(entry["scaler"])
        if not self.loaders:
            self._restore_generators(entry.get("generators", {}))
        if (metrics := entry.get("metrics", {}).get(self._fabric.global_rank)) is not None:
            states = serialization.unpack(metrics.cpu().numpy().tobytes())
            if lost := module_state.restore_metrics(self._named_modules(), states):
                self._gather.log_once("lost", f"note: {', '.join(lost)} had too large a state for the checkpoint.")
        self.is_stepped_by_hand = entry.get("stepped_by_hand", False)
        self.draws_before_fetch = bool(entry.get("draws_before_fetch"))
        for loader in self.loaders if self.draws_before_fetch else ():
            loader.position.restore_generators_now()
        return entry

    def fingerprint(self) -> object:
        """Return a value that changes when ``state`` does, apart from its loaders. This waits for the device.

        It is ``None`` if that would take the user's own ``state_dict()``, which may draw, print or call a collective.
        """
        others = [value for value in self.state.values() if not isinstance(value, Module | Optimizer | ResumableLoader)]
        if any(
            is_stateful(value) and not str(getattr(value.state_dict, "__module__", "")).startswith("torch.")
            for value in others
        ):
            return None
        tensors = [each for module in self.modules() for each in (*module.parameters(), *module.buffers())]
        groups = [{**group, "params": None} for optimizer in self.optimizers() for group in optimizer.param_groups]
        packed = Packed([groups, [value.state_dict() if is_stateful(value) else value for value in others]])
        return packed.layout.pickled, finite.digest([*tensors, *packed.tensors])

    def _restore_generators(self, by_rank: Mapping[int, torch.Tensor]) -> None:
        rank = self._fabric.global_rank
        saved = by_rank.get(rank, next(iter(by_rank.values()), None))
        states = None if saved is None else serialization.unpack(saved.cpu().numpy().tobytes())
        if states is None or rank not in by_rank:
            states = rng.reseeded(states, rank)
            log(f"warning: this resume is not exact: rank {rank}'s generators were lost, so they are reseeded.")
        rng.restore_global(states, self._fabric.device)

    def _named_modules(self) -> dict[str, Module]:
        return {str(name): self._unwrap(value) for name, value in self.state.items() if isinstance(value, Module)}

    def _from_each_rank(self, series: str, value: object) -> dict[int, torch.Tensor]:
        by_rank = self._gather.collect(series, str(self._saves), serialization.pack(value), MAX_GATHER_SECONDS)
        return {rank: torch.frombuffer(bytearray(data), dtype=torch.uint8) for rank, data in sorted(by_rank.items())}

    # What the supervisor asks

    def describe_batch(self) -> str:
        for loader in self.loaders:
            position = loader.position
            return f"batch {max(position.yielded - 1, 0)} of epoch {position.passes.epoch} (both counted from 0)"
        return f"the batch of step {self.step + 1:,}"

    def modules(self) -> Sequence[Module]:
        return [value for value in self.state.values() if isinstance(value, Module)]

    def optimizers(self) -> Sequence[Optimizer]:
        return [self._unwrap(value) for value in self.state.values() if isinstance(value, Optimizer)]

    def save(self, path: str, extras: StateDict, watch: WatchHook) -> None:
        self._saves += 1
        scaler, device = strategies.gradient_scaler(self.strategy), self._fabric.device
        metrics = module_state.metric_states(self._named_modules())
        entry = {
            "format": FORMAT,
            "step": self.step,
            "scaler": scaler.state_dict() if scaler else {},
            "generators": {} if self.loaders else self._from_each_rank("recovery", rng.capture_global(device)),
            "metrics": self._from_each_rank("metrics", metrics) if metrics else {},
            "in_place": [name for name, first in self._first_tensors.items() if self.state.get(name) is first],
            "stepped_by_hand": self.is_stepped_by_hand,
            "draws_before_fetch": self.draws_before_fetch,
        }
        state = dict(self.state)
        for name, value in state.items():  # first, so that no hook's draws or errors reach the ranks' generators
            if isinstance(value, ResumableLoader):
                state[name] = value.gather_state("recovery", str(self._saves))
        for name, value in state.items():
            if is_stateful(value) and not _is_trained(value):
                with watch(f"state[{name!r}].state_dict"):
                    state[name] = value.state_dict()
        self.strategy.save_checkpoint(path=path, state={**self._unwrap(state), KEY: {**entry, **extras}}, filter=None)


def _is_trained(value: object) -> bool:
    return isinstance(value, Module | Optimizer)
