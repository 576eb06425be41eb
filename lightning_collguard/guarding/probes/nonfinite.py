"""Notices weights that turn NaN, and remembers where a loss first went bad. No step waits for the device."""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from lightning_collguard._internals.compat import shards
from lightning_collguard._internals.compat.patches import Undo, wrap
from lightning_collguard._internals.protocol.messages import NonFinite
from lightning_collguard._internals.utils.log import warn_on_error
from lightning_collguard.guarding.probes.summaries import Number, Readout, is_capturing

LASTING = 60.0
"""Weights that have been NaN for this many seconds are not going to be mended."""
_CHECK_EVERY = 10.0
_CHECK_SHARE = 0.0005
"""Checks of the weights take this share of the training thread's time at most, while the losses are finite."""
_LOSSES_READ_TOGETHER = 32
_MAX_NAME_CHARS = 120


class StepAndBatch(NamedTuple):
    """Says where in training a loss was computed."""

    step: int
    batch: str


def local_values(value: object) -> Tensor | None:
    """Return the floating-point values that this rank holds of a tensor; ``None`` if it holds none."""
    if type(value) not in (Tensor, torch.nn.Parameter):  # a lazy parameter or a quantised one is left out
        # Not to_local(), which makes a view of a parameter's shard. A tensor subclass in there need not allow that.
        value = value._local_tensor if shards.is_dtensor(value) else None
    if not isinstance(value, Tensor) or not value.is_floating_point() or value.layout is not torch.strided:
        return None
    return value if value.element_size() > 1 and not value.is_meta and value.untyped_storage().nbytes() else None


def start_norms(values: Sequence[object]) -> list[Number]:
    """Return the 2-norm of this rank's part of each value, or 0. The device may have yet to compute them."""
    groups: dict[object, dict[int, Tensor]] = defaultdict(dict)
    for index, value in enumerate(values):
        if (tensor := local_values(value)) is not None and tensor.numel():
            groups[tensor.device, tensor.dtype][index] = tensor
    found: list[Number] = [0.0] * len(values)
    with torch.no_grad():
        for group in groups.values():
            for index, norm in zip(group, torch._foreach_norm(list(group.values())), strict=True):
                found[index] = norm
    return found


class LossLog:
    """Finds the latest series of steps whose losses were not finite. Losses on a GPU are read some steps later."""

    def __init__(self) -> None:
        self.first_bad: tuple[int, str] | None = None
        """The first loss of that series."""
        self.last_bad_step = -2
        self.is_frozen = False
        """The weights are NaN, so later losses say nothing of the cause."""
        self.latest_is_bad = False
        self._slots: dict[torch.device, Sequence[Tensor]] = {}
        self._copied: list[tuple[Tensor, StepAndBatch]] = []
        self._unread: deque[tuple[Readout, Sequence[StepAndBatch]]] = deque()

    def add(self, loss: Tensor, place: Callable[[], StepAndBatch]) -> None:
        if loss.is_cpu:
            if (is_bad := not math.isfinite(loss.item())) or self.latest_is_bad:
                self._note(is_bad, place())
        elif not is_capturing():
            self.add_for_later(loss, place())

    def add_for_later(self, loss: Tensor, place: StepAndBatch) -> None:
        """Copy a loss on its device. A CUDA graph or the program may write over the tensor itself."""
        if (slots := self._slots.get(loss.device)) is None:
            slots = self._slots[loss.device] = torch.zeros(_LOSSES_READ_TOGETHER, device=loss.device).unbind()
        slot = slots[len(self._copied)]
        slot.copy_(loss.detach().reshape(()) if loss.ndim else loss.detach())
        self._copied.append((slot, place))
        if len(self._copied) == _LOSSES_READ_TOGETHER:
            self.catch_up()

    def catch_up(self, *, wait: bool = False) -> None:
        """Start to read the losses that have been copied, and take in those that have arrived."""
        if self._copied:
            slots, places = zip(*self._copied, strict=True)
            self._unread.append((Readout(slots), places))
            self._copied = []
        while self._unread and (values := self._unread[0][0].read(wait=wait)) is not None:
            for value, place in zip(values, self._unread.popleft()[1], strict=True):
                self._note(not math.isfinite(value), place)

    def _note(self, is_bad: bool, place: StepAndBatch) -> None:
        self.latest_is_bad = is_bad
        if is_bad:
            if self.first_bad is None or (place.step > self.last_bad_step + 1 and not self.is_frozen):
                self.first_bad = (place.step, place.batch)
            self.last_bad_step = place.step


class NonFiniteProbe:
    """Checks the trained parameters now and then. The training thread calls it, and any thread may read ``report``.

    Args:
        place: Returns the current step and batch.
    """

    def __init__(self, place: Callable[[], StepAndBatch]) -> None:
        self.report: NonFinite | None = None
        self.place = self._usual_place = place
        self.is_fatal = False
        """``Recovery`` holds the last good state, so the job can be ended."""
        self._is_on = True
        self._models: list[weakref.ref[Module]] = []
        self._begin()

    def begin_run(self) -> None:
        """Forget the last Trainer call or Fabric."""
        self.report, self.place, self.is_fatal, self._models = None, self._usual_place, False, []
        self._begin()

    def add_model(self, model: Module) -> None:
        """Check ``model`` from now on. Every rank calls this, on its training thread."""
        self._models = [*(each for each in self._models if each() not in (None, model)), weakref.ref(model)]
        self._thread, self._has_baseline = threading.get_ident(), False

    def listen_to_backward(self) -> Undo:
        """See the loss of every backward pass, whoever starts it."""
        return wrap(torch.autograd, "backward", self._around_backward)

    def after_step(self) -> None:
        """Take in a check that has arrived, and start another if that is due."""
        if self._unread or time.monotonic() >= self._due or (self._losses.latest_is_bad and not self._has_reacted):
            self._guarded(self._advance)

    def conclude(self) -> bool:
        """Check once more, since training is over, and return whether weights are NaN. This waits for the device."""
        if self._has_baseline and self._models:
            self._guarded(self._conclude)
        return self.report is not None and self.report.count > 0

    def _begin(self) -> None:
        self._losses = LossLog()
        self._thread = threading.get_ident()
        self._has_baseline = self._has_reacted = False
        self._unread: deque[tuple[Readout, list[tuple[int, str]], int]] = deque()
        self._best: dict[tuple[int, str], int] = {}
        """For each parameter, the best that it has been: 0 for finite, 1 for infinite and 2 for NaN."""
        self._due = self._bad_since = math.inf
        self._finite_at = 0

    def _around_backward(self, backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not is_dynamo_compiling() and self._models and threading.get_ident() == self._thread:
            self._guarded(self._note_loss, args[0] if args else kwargs.get("tensors"))
        backward(*args, **kwargs)

    def _note_loss(self, loss: object) -> None:
        if not self._has_baseline and not is_capturing():  # by now a checkpoint has been loaded
            self._has_baseline = True
            self._start_check()
            self._due = 0.0
        if type(loss) is not Tensor or loss.ndim:  # unlike nearly every loss
            loss = local_values(loss[0] if type(loss) in (tuple, list) and loss else loss)  # type: ignore[index]
            if loss is None or loss.numel() != 1:
                return
        if loss.is_cuda or loss.is_cpu:
            self._losses.add(loss, self.place)

    def _guarded(self, work: Callable[..., None], *args: object) -> None:
        if self._is_on:
            try:
                work(*args)
            except Exception:
                self._is_on = False
                with warn_on_error("cannot check the weights, so NaN will go unreported"):
                    raise

    def _advance(self) -> None:
        if is_capturing():
            return
        self._losses.catch_up()
        is_bad = self._losses.latest_is_bad
        if not self._unread and (time.monotonic() >= self._due or (is_bad and not self._has_reacted)):
            self._has_reacted = is_bad
            self._start_check()
        self._read_checks(wait=False)

    def _conclude(self) -> None:
        self._losses.catch_up(wait=True)
        if any(each() is not None for each in self._models):  # a script's function may have returned, and freed them
            self._start_check()
        self._read_checks(wait=True)
        self._models, self._due = [], math.inf
        self.report = replace(self.report or NonFinite(), has_ended=True, bad_loss=self._losses.first_bad)

    def _start_check(self) -> None:
        started = time.thread_time()
        models = [model for each in self._models if (model := each()) is not None]
        named = {(id(model), name): each for model in models for name, each in model.named_parameters()}
        trained = {key: each for key, each in named.items() if each.requires_grad and local_values(each) is not None}
        self._unread.append((Readout(start_norms(list(trained.values()))), list(trained), self.place().step))
        pause = _CHECK_EVERY if self.report else max(_CHECK_EVERY, (time.thread_time() - started) / _CHECK_SHARE)
        self._due = time.monotonic() + min(pause, 10 * _CHECK_EVERY)

    def _read_checks(self, *, wait: bool) -> None:
        while self._unread and (norms := self._unread[0][0].read(wait=wait)) is not None:
            _, keys, step = self._unread.popleft()
            ruined = []
            for key, norm in zip(keys, norms, strict=True):
                state = 2 if math.isnan(norm) else int(math.isinf(norm))
                self._best[key] = min(self._best.get(key, state), state)
                # A healthy parameter may become infinite, as a mask does. The loss then stays finite.
                if state > self._best[key] and (state == 2 or self._losses.latest_is_bad):
                    ruined.append(key[1])
            self._take_in(ruined, step)

    def _take_in(self, ruined: Sequence[str], step: int) -> None:
        losses, now = self._losses, time.monotonic()
        losses.is_frozen = bool(ruined)
        if not ruined:
            self.report, self._finite_at, self._bad_since = None, step, math.inf
            if losses.last_bad_step < step - 1:
                losses.first_bad, self._has_reacted = None, False
            return
        self._bad_since, self._due = min(self._bad_since, now), min(self._due, now + _CHECK_EVERY)
        first = self.report or NonFinite(shards.name_in_script(ruined[0])[-_MAX_NAME_CHARS:], len(ruined), step)
        self.report = NonFinite(
            first.tensor,
            first.count,
            first.found_at,
            finite_at=self._finite_at,
            bad_loss=losses.first_bad,
            has_lasted=now - self._bad_since >= LASTING,
            is_fatal=self.is_fatal,
        )
