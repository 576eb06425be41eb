"""Saves and restores what one rank of a Trainer holds in mid-training, and Lightning's checkpoints leave out."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import Module

from lightning_collguard._internals.utils.classes import is_a
from lightning_collguard.resume import module_state, plain_values
from lightning_collguard.resume.rng import RngSources, is_generator
from lightning_collguard.resume.trainer import logged_results

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

Saved = dict[str, Any]
"""It holds only plain values. A key that is missing restores nothing."""

_ABSENT = object()


class WorkingState:
    """Covers logged values, metrics, the modules' switches, and the attributes that belong to one epoch.

    Those are the ones that ``on_train_epoch_start`` assigns, the containers that an epoch's or a validation's hooks
    empty, and random generators.
    It also notes which other attributes of the user's module and callbacks have changed, to say if they are lost.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._first_switches: module_state.Switches | None = None
        self._first_summaries: dict[str, str] = {}
        self._settled_switches: module_state.Switches = {}
        """The switches as they were when the epoch's batches or its last validation began."""
        self._assigned: set[str] = set()
        self._collecting: dict[str, list[object]] = {}
        """Maps each list that was empty as the epoch began to the items that it had got before the resume."""
        self._emptied: set[str] = set()
        """The containers that a hook has been seen to empty."""
        self._is_ending_epoch = False
        self._before_validation: Saved | None = None

    def begin(self) -> None:
        """Note how things stand after ``on_train_start``, which is how a resumed run will find them."""
        if self._first_switches is None:
            self._first_switches = self._settled_switches = module_state.switches(self._roots())
            self._first_summaries = _summaries(self._held())

    @contextmanager
    def starting_epoch(self) -> Iterator[None]:
        """Note the attributes that the block assigns."""
        before = self._attributes()
        with self._noting_emptied():
            yield
        self._assigned |= {key for key, value in self._attributes().items() if before.get(key, _ABSENT) is not value}
        self._settled_switches = module_state.switches(self._roots())
        known = self._assigned | self._emptied
        self._collecting = {key: [] for key, items in self._lists().items() if not items and key not in known}

    @contextmanager
    def ending_epoch(self) -> Iterator[list[str]]:
        """Lend the block what the lists had collected before the resume, for ``on_train_epoch_end`` to reduce.

        A list that the block does not empty is no epoch's collection. It gives the items back, and its name is listed.
        """
        collecting, self._collecting, lost = self._collecting, {}, []  # type: ignore[var-annotated]
        lent = {key: (own, len(collecting[key])) for key, own in self._lists().items() if collecting.get(key)}
        for key, (own, _) in lent.items():
            own[:0] = collecting[key]
        self._is_ending_epoch = True
        with self._noting_emptied():
            yield lost
        self._is_ending_epoch = False
        for key, own in self._lists().items():
            if key in lent and own is lent[key][0] and own and own[0] is collecting[key][0]:
                del own[: lent[key][1]]
                lost.append(key)

    @contextmanager
    def validating(self) -> Iterator[None]:
        """Keep what a validation changes, for a checkpoint from inside it. That stays if it raises."""
        self._settled_switches = module_state.switches(self._roots())
        self._before_validation = self._counts()
        with self._noting_emptied():
            yield
        self._before_validation = None

    @contextmanager
    def _noting_emptied(self) -> Iterator[None]:
        filled = [key for key, container in self._containers().items() if container]
        yield
        containers = self._containers()
        self._emptied.update(key for key in filled if key in containers and not containers[key])

    def capture(self, *, is_settled: bool, repeats_validation: bool = False, has_sums: bool = True) -> Saved:
        """Return a copy of the state.

        Args:
            is_settled: No code of the user's is under way, which may have changed a mode for the moment.
            repeats_validation: A resume will run any validation that is under way from its start.
            has_sums: The logged values are not those of a hook that a resume will run again.
        """
        roots, first = self._roots(), self._first_switches or {}
        is_settled = is_settled and self._before_validation is None
        switches = module_state.switches(roots) if is_settled else self._settled_switches
        values = {key: value for key, value in self._attributes().items() if key in self._assigned}
        lists = {key: self._collecting[key] + own for key, own in self._lists().items() if key in self._collecting}
        to_refill, held = self._emptied - self._assigned - self._collecting.keys(), self._held()
        refilled = {
            key: type(own)() if self._is_ending_epoch else own  # a resume does not run the hook that would empty it
            for key, own in self._containers().items()
            if key in to_refill
        }
        summaries = _summaries(held).items() if first else ()
        return {
            **((repeats_validation and self._before_validation) or self._counts()),
            "latest": logged_results.latest_values(self._trainer),
            "sums": logged_results.running_sums(self._trainer) if has_sums else {},
            "to_reset": logged_results.metrics_to_reset(self._trainer),
            "switches": {key: value for key, value in switches.items() if first.get(key, value) != value},
            "pruned": module_state.pruned_tensors(roots),
            "attributes": _copies(values),
            "collected": _copies(lists),
            "refilled": _copies(refilled),
            "generators": _generators(held).capture_own(),
            "changed": {key: text for key, text in summaries if text != self._first_summaries.get(key)},
        }

    def restore(self, saved: Saved, *, follows_batch: bool) -> list[str]:
        """Put back the result of :meth:`capture`. Return the names of what it could not hold, and differs now."""
        roots, device = self._roots(), self._trainer.strategy.root_device
        logged = (saved.get(key, {}) for key in ("latest", "sums", "validation_steps"))
        logged_results.restore(self._trainer, *logged, follows_batch=follows_batch)
        lost = module_state.restore_metrics(roots, saved.get("metrics", {}))
        for name in saved.get("to_reset", ()):
            with suppress(AttributeError):
                roots["module"].get_submodule(name).reset()  # type: ignore[operator]
        if "switches" in saved:
            module_state.set_switches(roots, {**(self._first_switches or {}), **saved["switches"]})
        module_state.prune_again(roots, saved.get("pruned", []))
        resets = (getattr(each, "_use_lottery_ticket_hypothesis", None) for each in self._trainer.callbacks)  # type: ignore[attr-defined]
        lost += ["ModelPruning's copy of the first weights"] if saved.get("pruned") and any(resets) else []
        owners = self._owners()
        for key, value in _placed(saved.get("attributes", {}), device).items():
            owner, _, name = key.rpartition(".")
            if owner in owners:
                vars(owners[owner])[name] = value
                self._assigned.add(key)
        containers = self._containers()
        for key, items in _placed(saved.get("refilled", {}), device).items():
            if key in containers and not (own := containers[key]) and type(own) is type(items):
                fill = own.extend if type(own) is list else own.update  # in place, since a hook may hold it too
                fill(items)
            self._emptied.add(key)
        _generators(self._held()).restore(saved.get("generators"))
        self._settled_switches = module_state.switches(roots)
        # A list that is not empty has been loaded by the user's own hook.
        collected, lists = _placed(saved.get("collected", {}), device), self._lists()
        self._collecting = {key: items for key, items in collected.items() if lists.get(key) == []}
        now, changed = _summaries(self._held()), saved.get("changed", {})
        return lost + [key for key, text in changed.items() if now.get(key) != text and key not in self._collecting]

    def _containers(self) -> dict[str, Any]:
        return {key: value for key, value in self._attributes().items() if type(value) in (list, dict, set)}

    def _lists(self) -> dict[str, list[object]]:
        return {key: value for key, value in self._containers().items() if type(value) is list}

    def _counts(self) -> Saved:
        metrics = module_state.metric_states(self._roots())
        return {"metrics": metrics, "validation_steps": logged_results.validation_steps(self._trainer)}

    def _owners(self) -> dict[str, object]:
        """Return the module, and the callbacks that the user has written, by their classes' names."""
        owners: dict[str, object] = {}
        for owner in (self._trainer.lightning_module, *self._trainer.callbacks):  # type: ignore[attr-defined]
            if not owners or not is_library_code(type(owner)):
                name = type(owner).__name__
                owners[f"{name} {len(owners)}" if name in owners else name] = owner
        return owners

    def _roots(self) -> dict[str, Module]:
        metrics = {
            f"{type(callback).__name__}.{name}": value
            for callback in self._trainer.callbacks  # type: ignore[attr-defined]
            for name, value in vars(callback).items()
            if isinstance(value, Module) and is_a(value, "Metric", "MetricCollection")
        }
        return {"module": self._trainer.lightning_module, **metrics}

    def _attributes(self) -> dict[str, Any]:
        """Return the attributes that the user's code has given the module and the callbacks."""
        values = {}
        for label, owner in self._owners().items():
            inherited = _inherited_attributes(owner.__class__)  # type: ignore[arg-type]
            for name, value in list(vars(owner).items()):
                if name not in inherited and not name.startswith(("_hparams", "_collguard")):
                    values[f"{label}.{name}"] = value
        return values

    def _held(self) -> dict[str, object]:
        """Return what the user's module, submodules and callbacks hold outside a checkpoint."""
        values = self._attributes()
        root = self._trainer.lightning_module
        for path, module in root.named_modules(prefix=type(root).__name__):
            if not is_a(module, "Metric", "MetricCollection"):
                names = [*module._non_persistent_buffers_set]
                if module is not root and not type(module).__module__.startswith("torch."):
                    names += [name for name in vars(module) if name != "training" and not name.startswith("_")]
                values.update({f"{path}.{name}": getattr(module, name, None) for name in names})
        return values


def _summaries(values: dict[str, object]) -> dict[str, str]:
    return {key: text for key, value in values.items() if (text := plain_values.summary(value))}


def _generators(values: dict[str, object]) -> RngSources:
    return RngSources({key: value for key, value in values.items() if is_generator(value)}, counters=False)


def _copies(values: dict[str, Any]) -> dict[str, tuple[Any, bool]]:
    """Return a copy of each plain value that there is room for, with whether it is on the CPU."""
    copies, room = {}, float(module_state.size_limit())
    for key, value in values.items():
        if (size := plain_values.size_of(value)) <= room:
            copies[key] = (plain_values.copy_of(value), plain_values.is_on_cpu(value))
            room -= size
    return copies


def _placed(copies: dict[str, tuple[Any, bool]], device: torch.device) -> dict[str, Any]:
    """Return the values in a result of :func:`_copies`. Those that were not on the CPU are moved to ``device``."""
    return {key: value if on_cpu else plain_values.on_device(value, device) for key, (value, on_cpu) in copies.items()}


def is_library_code(code: object) -> bool:
    """Whether a class or a function is Lightning's own, or this package's."""
    package = str(getattr(code, "__module__", "")).partition(".")[0]
    return package in ("lightning", "pytorch_lightning", "lightning_collguard")


@functools.cache
def _inherited_attributes(cls: type) -> frozenset[str]:
    """Return the attributes that ``LightningModule`` or ``Callback`` gives each instance."""
    base = next((each for each in cls.__mro__ if each.__name__ == "LightningModule" and is_library_code(each)), None)
    return frozenset(vars(base())) if base else frozenset()
