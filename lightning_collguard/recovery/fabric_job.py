"""Describes a training loop written with Fabric to the supervisor, by way of the ``state`` that it saves."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import TYPE_CHECKING, Any

import msgspec
import torch
from torch.nn import Module
from torch.optim import Optimizer

from lightning_collguard.compat import lightning_packages, strategies
from lightning_collguard.recovery.job import Contents, Place, Ranks, StateDict
from lightning_collguard.resumable_loader import ResumableLoader
from lightning_collguard.resume import rng, serialization
from lightning_collguard.utils.log import log

if TYPE_CHECKING:
    from lightning.fabric import Fabric
    from lightning.fabric.loggers import Logger
    from lightning.fabric.strategies import Strategy

KEY = "collguard_recovery"
"""The checkpoint's entry for what ``state`` lacks: the step, the gradient scaler, and the generators if no loader."""
FORMAT = 1
_TRAINED = (Module, Optimizer)


class FabricJob:
    """A :class:`~lightning_collguard.recovery.job.Job`."""

    is_validating = False
    """A hand-written validation cannot be seen."""

    def __init__(self, fabric: Fabric, state: MutableMapping[str, Any]) -> None:
        self.step = 0
        """The loop's handle advances this."""
        self.loaders = {name: value for name, value in state.items() if isinstance(value, ResumableLoader)}
        self.scaler_updates = strategies.ScalerUpdates([strategies.gradient_scaler(fabric.strategy), *state.values()])
        self._fabric = fabric
        self._state = state
        self._unwrap = lightning_packages.in_use(lightning_packages.FABRICS, "wrappers")._unwrap_objects
        self._sorted: dict[str, int] = {}
        """The ``id`` of each module and optimizer in ``state`` when that was last sorted; 0 for its other values."""
        self._modules: dict[str, Module] = {}
        self._optimizers: dict[str, Optimizer] = {}
        self._sources: dict[str, Callable[[], object]] = {}
        self._sort_state()

    def place(self) -> Place:
        """Return where the loop stands now."""
        marks = [loader.mark() for loader in self.loaders.values()] or [self._mark_generators()]
        return Place(self.step, lambda: msgspec.msgpack.encode([mark() for mark in marks]))

    def has_scaled_a_step(self) -> bool:
        """Whether a gradient scaler has made or skipped a step of an optimizer in ``state``, since it was reset."""
        return self.scaler_updates.has_updated([*self._optimizers.values(), *self._state.values()])

    def load(self, path: str) -> None:
        """Load a checkpoint into ``state``. Every rank must call this."""
        # Only these: the sharding strategies would replace a scheduler with its saved dict.
        own = {name: self._state[name] for name in (*self._modules, *self._optimizers)}
        rest = self._fabric.load(path, own, **strategies.loading_everything(self._fabric.load))
        if missing := [name for name in self._state if name not in own and name not in rest]:
            raise KeyError(
                f"{path} lacks {', '.join(map(repr, missing))}, which state has. To go on from it, add "
                f"{'them' if missing[1:] else 'that'} to state after recover(); to start afresh, use another dirpath."
            )
        entry = rest.pop(KEY, {})
        if entry.get("format", FORMAT) > FORMAT:
            raise ValueError(f"{path} is from a later lightning_collguard; upgrade to read it.")
        for name, saved in rest.items():
            if hasattr(self._state.get(name), "load_state_dict"):
                self._state[name].load_state_dict(saved)
            elif name in self._state or not strategies.why_not_rescuable(self.strategy, ()):  # DeepSpeed adds its own
                self._state[name] = saved
        if entry.get("scaler") and (scaler := strategies.gradient_scaler(self.strategy)):
            scaler.load_state_dict(entry["scaler"])
        if not self.loaders:
            self._restore_generators(entry.get("generators", {}))

    def _mark_generators(self) -> Callable[[], bytes]:
        return functools.partial(serialization.pack, rng.capture_global(self._fabric.device))

    def _restore_generators(self, by_rank: Mapping[int, torch.Tensor]) -> None:
        rank = self._fabric.global_rank
        saved = by_rank.get(rank, next(iter(by_rank.values()), None))
        states = None if saved is None else serialization.unpack(saved.cpu().numpy().tobytes())
        if states is None or rank not in by_rank:
            states = rng.reseeded(states, rank)
            log(f"warning: this resume is not exact: rank {rank}'s generators were lost, so they are reseeded.")
        rng.restore_global(states, self._fabric.device)

    def _entry(self, step: int, scaler: StateDict, generators: Mapping[int, bytes]) -> StateDict:
        as_tensors = {rank: torch.frombuffer(bytearray(data), dtype=torch.uint8) for rank, data in generators.items()}
        return {"format": FORMAT, "step": step, "scaler": scaler, "generators": as_tensors}

    def _sort_state(self) -> None:
        """Sort the entries of ``state`` into modules, optimizers and the rest, if the program has changed them."""
        now = {name: id(value) if isinstance(value, _TRAINED) else 0 for name, value in self._state.items()}
        if now == self._sorted:
            return
        self._sorted = now
        own = self._unwrap({name: self._state[name] for name, identity in now.items() if identity})
        self._modules = {name: value for name, value in own.items() if isinstance(value, Module)}
        self._optimizers = {name: value for name, value in own.items() if isinstance(value, Optimizer)}
        others = [name for name in now if name not in own and name not in self.loaders]
        self._sources = {_source_name(name): functools.partial(self._read, name) for name in others}

    def _read(self, name: str) -> object:
        value = self._state[name]
        return value.state_dict() if hasattr(value, "state_dict") and hasattr(value, "load_state_dict") else value

    # What the supervisor asks

    @property
    def strategy(self) -> Strategy:
        return self._fabric.strategy

    @property
    def loggers(self) -> Sequence[Logger]:
        return self._fabric.loggers

    def describe_batch(self) -> str:
        for loader in self.loaders.values():
            counters = loader._position.mark()().counters
            return f"batch {max(counters.batch - 1, 0)} of epoch {counters.epoch} (both counted from 0)"
        return f"the batch of step {self.step + 1:,}"

    def modules(self) -> Mapping[str, Module]:
        return self._modules

    def wrapped_modules(self) -> Sequence[Module]:
        return [self._state[name] for name in self._modules]

    def optimizers(self) -> Mapping[str, Optimizer]:
        self._sort_state()
        return self._optimizers

    def module_state(self, module: Module) -> StateDict:
        return self.strategy.get_module_state_dict(module)

    def sources(self) -> Mapping[str, Callable[[], object]]:
        return self._sources

    def place_after_update(self, *, all_optimizers: bool) -> Place | None:
        return self.place_after_batch() if all_optimizers else None

    def place_after_batch(self) -> Place:
        return self.place()._replace(step=self.step + 1)

    def sources_due(self) -> set[str]:
        return set()

    def save(self, path: str) -> None:
        scaler = strategies.gradient_scaler(self.strategy)
        generators = [] if self.loaders else Ranks(self.strategy).gather(self._mark_generators()())
        entry = self._entry(self.step, scaler.state_dict() if scaler else {}, dict(enumerate(generators)))
        self._fabric.save(path, {**self._state, KEY: entry})

    def build_checkpoint(self, contents: Contents) -> StateDict:
        marks = {rank: msgspec.msgpack.decode(data, type=list[bytes]) for rank, data in contents.positions.items()}
        checkpoint: StateDict = {**contents.modules, **contents.optimizers}
        checkpoint.update(
            {name: contents.values[key] for name in self._sorted if (key := _source_name(name)) in contents.values}
        )
        for index, (name, loader) in enumerate(self.loaders.items() if marks else ()):
            checkpoint[name] = loader.state_from({rank: own[index] for rank, own in marks.items()})
        generators = {} if self.loaders else {rank: own[0] for rank, own in marks.items()}
        return {**checkpoint, KEY: self._entry(contents.place.step, contents.scaler, generators)}

    def take_sharded_part(self, checkpoint: StateDict) -> StateDict:
        return {name: checkpoint.pop(name) for name in (*self._modules, *self._optimizers)}


def _source_name(name: str) -> str:
    return f"state[{name!r}]"
