"""Remembers the last boundaries, and turns the latest into a snapshot of the state when a rescue needs one."""

from __future__ import annotations

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_collguard.compat import shards, strategies
from lightning_collguard.recovery import notes, tensors
from lightning_collguard.recovery.copies import BoundaryCopies, Slot, buffer_slots
from lightning_collguard.recovery.job import Contents, Job, Place, StateDict
from lightning_collguard.recovery.tensors import HostReader
from lightning_collguard.recovery.updates import Reading, UpdateTracker
from lightning_collguard.timing import LOCAL_POLL, RecoveryBudget

_REMEMBERED = 6
_SCALER_TENSORS = ("_scale", "_growth_tracker")


class Boundary(NamedTuple):
    """What was noted at one boundary."""

    number: int
    updates: int
    place: Place
    notes: Mapping[str, object]
    param_groups: list[list[dict[str, Any]]]
    """Each optimizer's, for the learning rates."""


@dataclass(frozen=True)
class Snapshot:
    """What one rank can give to a rescue. Its tensors are the live ones, so :attr:`is_valid` has the last word."""

    places: Mapping[int, Place]
    """By the number of each boundary that the rank remembers."""
    problem: str | None = None
    """Why it lacks ``contents`` or ``weights``, as the end of a sentence about the rank."""
    updates: int | None = None
    """How many updates its tensors have had since the start; ``None`` if they cannot be used."""
    contents: Contents | None = None
    """Without the positions. ``None`` if its tensors cannot be used."""
    boundary: int | None = None
    """The boundary that all of ``contents`` is of; ``None`` if only its tensors can be used."""
    is_provisional: bool = False
    """That boundary had yet to be reached, but all that a step changes had been changed."""
    weights: list[Tensor] = field(default_factory=list)
    """What this rank holds of the trained parameters."""
    part: str = ""
    parts: int = 1
    is_sharded: bool = False
    is_valid: Callable[[], bool] = lambda: False
    """Says whether the tensors are still as they were."""


class _NotUsableError(Exception):
    """Its text ends a sentence about the rank."""


class _InUpdateError(_NotUsableError):
    """The rank has done the step's forward and backward pass, so the others may have finished that step."""


class StepMemory:
    """The training thread calls :meth:`note_boundary`, and any thread may call :meth:`snapshot`."""

    def __init__(self, job: Job) -> None:
        device = job.strategy.root_device
        self.tracker = UpdateTracker(device)
        self.reader = HostReader(device)
        self._job = job
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        """The training thread's."""
        self._places: deque[tuple[int, Place]] = deque(maxlen=_REMEMBERED)
        """Each boundary's, from before the rest of it is noted. No lock guards these."""
        self._lock = threading.Lock()
        """Held while a boundary is noted, and while a snapshot is taken. It guards the fields below."""
        self._boundaries: deque[Boundary] = deque(maxlen=_REMEMBERED)
        self._note_taker = notes.NoteTaker()
        self._optimizers: Mapping[str, Optimizer] = {}
        self._copies: BoundaryCopies | None = None
        self._layouts: dict[str, dict[str, object]] = {}
        """The state dict of each sharded module. Its hooks cannot run in the middle of a step, so it is read early."""
        self._buffer_slots: dict[int, Slot] = {}
        """By the ``id`` that each buffer has in the layouts."""
        self._noted = torch.cuda.Event() if device.type == "cuda" else None

    def note_boundary(self, number: int, place: Place, *, look_again: bool) -> None:
        """Note all that the next step will overwrite. With ``look_again``, first find the model's tensors anew."""
        job = self._job
        self._places.append((number, place))
        self.tracker.gate.wait()
        with self._lock:
            optimizers = job.optimizers()
            if optimizers != self._optimizers:
                self._optimizers = dict(optimizers)
                self.tracker.follow(optimizers.values())
                look_again = True
            if self.tracker.count:  # before that there is nothing to rescue, and lazy modules are not set up
                self._copy_small_tensors(look_again=look_again)
            self._boundaries.append(self._boundary(number, place))
            if self._noted is not None:
                self._noted.record(self._stream)

    def note_end(self, number: int, place: Place) -> None:
        """Note where a finished loop stands. The probes stay, to show whether the script has changed the weights."""
        if self._boundaries and self._boundaries[-1].updates != self.tracker.count:
            self.note_boundary(number, place, look_again=True)
            return
        with self._lock:
            self._boundaries.append(self._boundary(number, place))

    def close(self) -> None:
        self.tracker.follow([])
        self.tracker.gate.set()

    def places(self) -> Mapping[int, Place]:
        """Return where the loop stood at the last boundaries, by their numbers. This never blocks.

        If the step since then has made its update, the next boundary is among them.
        """
        places = dict(self._places.copy())
        last = self._boundaries[-1] if self._boundaries else None
        if last is not None and last.number == max(places) and last.updates != self.tracker.count:
            return self._with_next_place(places)
        return places

    def snapshot(self) -> Snapshot:
        """Return as much of the last boundary's state as can be vouched for. This copies no large tensor."""
        if not self._lock.acquire(timeout=RecoveryBudget().device):
            return Snapshot(self.places(), "was stuck in the state_dict() of a callback or a scheduler")
        try:
            result = Snapshot({boundary.number: boundary.place for boundary in self._boundaries})
            try:
                return self._add_state(result)
            except _InUpdateError as error:
                return replace(result, places=self._with_next_place(result.places), problem=str(error))
            except _NotUsableError as error:
                return replace(result, problem=str(error))
            except Exception as error:
                return replace(result, problem=f"could not read its state ({type(error).__name__}: {error})")
        finally:
            self._lock.release()

    def _with_next_place(self, places: Mapping[int, Place]) -> Mapping[int, Place]:
        """Add this rank's place and generators for the end of the step, in case another rank can write that."""
        with suppress(Exception):  # they are then reseeded
            return {**places, max(places) + 1: self._job.place_after_batch()}
        return places

    def _boundary(self, number: int, place: Place) -> Boundary:
        groups = [[group.copy() for group in optimizer.param_groups] for optimizer in self._optimizers.values()]
        return Boundary(number, self.tracker.count, place, self._note_taker.take(self._job.sources()), groups)

    def _copy_small_tensors(self, *, look_again: bool) -> None:
        if self._copies is not None and not look_again:
            try:
                return self._copies.refresh()
            except (RuntimeError, TypeError, KeyError):
                pass  # a buffer has another shape now, or has gone
        modules = self._job.modules()
        slots = buffer_slots(modules.values())
        self._buffer_slots = {id(owner[name]): (owner, name) for owner, name in slots}
        self._layouts = {}
        weights: list[object] = []
        for name, module in modules.items():
            if shards.is_sharded(module):
                layout = self._layouts[name] = shards.local_state_dict(module) or {}
                weights += [value for value in layout.values() if id(value) not in self._buffer_slots]
            else:
                weights += module.parameters()
        if (scaler := strategies.gradient_scaler(self._job.strategy)) is not None:
            slots = [*((vars(scaler), name) for name in _SCALER_TENSORS), *slots]
        self._copies = BoundaryCopies(slots, weights)
        self._copies.refresh()

    def _add_state(self, result: Snapshot) -> Snapshot:
        reading = self.tracker.read()
        if reading.problem:
            raise _InUpdateError(reading.problem)
        if not reading.count or not self._boundaries:
            return replace(result, updates=0)
        if self._copies is None:
            raise _NotUsableError("had yet to finish its first step")
        boundary = self._boundaries[-1]
        is_provisional = reading.count != boundary.updates
        device_has_noted = self._noted is None or self._noted.query()
        uses_copies = device_has_noted and not is_provisional
        weights_are_same = self._copies.weights_check(self.reader) if uses_copies else lambda: True
        if not weights_are_same():
            raise _NotUsableError("had changed its weights outside an optimizer's step, as a swap for validation does")

        problem = None
        if is_provisional:
            updated = [self.tracker.last_count_of.get(each, 0) > boundary.updates for each in self._optimizers.values()]
            place = None if reading.queued else self._job.place_after_update(all_optimizers=all(updated))
            if place is None:
                raise _InUpdateError("had done only some of a step's optimizer updates")
            boundary = self._boundary(boundary.number + 1, place)
            result = replace(result, places={**result.places, boundary.number: place})
            problem = self._why_step_is_unfinished(boundary)
        if self._stream is not None and not uses_copies:
            problem = problem or self._why_device_is_behind(boundary)
        values = {}
        for name, note in boundary.notes.items():
            try:
                values[name] = notes.restore(note)
            except notes.ChangedError:
                problem = f"had changed a large tensor in {name} since the last step"

        substitute = self._copies.substitute(self.reader) if uses_copies else lambda value: value
        modules = {name: self._module_state(name, substitute) for name in self._job.modules()}
        optimizers = {
            name: self._optimizer_state(optimizer, groups, reading)
            for (name, optimizer), groups in zip(self._optimizers.items(), boundary.param_groups, strict=True)
        }
        part, parts = tensors.part_of(value for layout in self._layouts.values() for value in layout.values())
        return replace(
            result,
            problem=problem,
            updates=reading.count,
            contents=Contents(boundary.place, modules, optimizers, values, self._scaler_state(substitute), {}),
            boundary=None if problem else boundary.number,
            is_provisional=is_provisional,
            weights=self._trained_weights(),
            part=part,
            parts=parts,
            is_sharded=bool(self._layouts),
            is_valid=lambda: self.tracker.read_now() == reading and weights_are_same(),
        )

    def _step_changes(self) -> list[set[notes.Change]]:
        """Return what changed in each of the last few steps."""
        pairs = itertools.pairwise(self._boundaries)
        return [set(notes.changes(old.notes, new.notes)) for old, new in pairs if old.updates != new.updates]

    def _why_step_is_unfinished(self, now: Boundary) -> str | None:
        """Check that all that has changed in every recent step, such as a step counter, has changed in this one."""
        if not (earlier := self._step_changes()):
            return "had yet to finish its first step"
        changed = set(notes.changes(self._boundaries[-1].notes, now.notes))
        behind = {str(change.path[0]) for change in set.intersection(*earlier) - changed}
        behind |= self._job.sources_due() - {change.path[0] for change in changed}
        return f"had updated its weights, but had yet to advance {', '.join(sorted(behind))}" if behind else None

    def _why_device_is_behind(self, boundary: Boundary) -> str | None:
        """Check that the device does not hang between the update and the step's end, with a tensor yet to advance."""
        time.sleep(LOCAL_POLL)
        if self._stream is None or self._stream.query():
            return None
        recent = [*self._step_changes()[-1:], notes.changes(self._boundaries[-1].notes, boundary.notes)]
        on_device = {str(change.path[0]) for step in recent for change in step if change.on_device}
        return f"may not have advanced {', '.join(sorted(on_device))} on its device" if on_device else None

    def _module_state(self, name: str, substitute: Callable[[Any], Any]) -> StateDict:
        if name not in self._layouts:
            return cast(StateDict, tensors.map_leaves(self._job.module_state(self._job.modules()[name]), substitute))
        if not self._layouts[name]:
            raise _NotUsableError("has FSDP combined with tensor parallelism, whose shards only FSDP can read")
        state = {}
        for key, value in self._layouts[name].items():
            if slot := self._buffer_slots.get(id(value)):
                value = slot[0][slot[1]]
            state[key] = substitute(tensors.to_shard(value))
        return state

    def _optimizer_state(self, optimizer: Optimizer, noted_groups: list[dict[str, Any]], reading: Reading) -> StateDict:
        if len(noted_groups) != len(optimizer.param_groups):
            raise _NotUsableError("had added parameters to an optimizer since the last step")
        own = _counted_back(optimizer) if reading.queued is optimizer else optimizer.state
        if self._layouts:
            layout = {key: value for each in self._layouts.values() for key, value in each.items()}
            state = tensors.sharded_optimizer_state(optimizer.param_groups, own, layout)
        else:
            state = optimizer.state_dict()
            changed = {id(optimizer.state[parameter]): value for parameter, value in own.items()}
            state["state"] = {key: changed.get(id(value), value) for key, value in state["state"].items()}
            state = tensors.map_leaves(state, tensors.to_shard)
        for group, noted in zip(state["param_groups"], noted_groups, strict=True):
            group.update({key: value for key, value in noted.items() if key != "params"})
        return state

    def _scaler_state(self, substitute: Callable[[Any], Any]) -> StateDict:
        scaler = strategies.gradient_scaler(self._job.strategy)
        if scaler is None:
            return {}
        stand_in = object.__new__(type(scaler))
        vars(stand_in).update(vars(scaler))
        for name in _SCALER_TENSORS:
            if (tensor := vars(scaler)[name]) is not None:
                vars(stand_in)[name] = self.reader.read(substitute(tensor))
        return dict(stand_in.state_dict())

    def _trained_weights(self) -> list[Tensor]:
        trained: list[object] = [
            parameter
            for optimizer in self._optimizers.values()
            for group in optimizer.param_groups
            for parameter in group["params"]
        ]
        if self._layouts:
            layouts = self._layouts.values()
            trained = [value for layout in layouts for value in layout.values() if id(value) not in self._buffer_slots]
        return [values for weight in trained if (values := tensors.local_values(weight)) is not None]


def _counted_back(optimizer: Optimizer) -> dict[Tensor, StateDict]:
    """Return each parameter's state, without the count that the host has made of an update that is only queued."""
    states = {}
    for parameter, state in optimizer.state.items():
        step = state.get("step")
        was_counted = step is not None and parameter.grad is not None and not getattr(step, "is_cuda", False)
        states[parameter] = {**state, "step": step - 1} if was_counted else state
    return states
