"""Telling the timeline when a step's work changes its kind. None of this changes what runs, or in which order."""

from __future__ import annotations

import gc
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling

from lightning_collguard.compat import patch_points
from lightning_collguard.compat.patches import Undo, wrap
from lightning_collguard.probes.step_timer import Section, StepTimer


def install(step_timer: StepTimer, strategy: Any) -> Undo:
    """Raises where a place has moved: without every kind of wait, an innocent rank would look slow."""
    device = strategy.root_device
    step_timer.device = device if device.type == "cuda" else None
    with ExitStack() as stack:
        for place in patch_points.waits(on_device=step_timer.device is not None):
            stack.callback(wrap(*place, partial(_waiting, step_timer)))
        if step_timer.device is not None:
            stack.callback(wrap(*patch_points.stream_wait(), partial(_stream_waiting, step_timer)))
        if hasattr(strategy, "lightning_module"):
            for place in patch_points.fetches(strategy):
                stack.callback(wrap(*place, partial(during, step_timer, Section.DATA)))
        else:
            stack.callback(wrap(*patch_points.fabric_forward(strategy), partial(_forward, step_timer)))
            stack.callback(wrap(*patch_points.fabric_backward(strategy), partial(_fabric_backward, step_timer)))
        gc.callbacks.append(step_timer.on_gc)
        stack.callback(gc.callbacks.remove, step_timer.on_gc)
        step_timer.trusted = True
        return stack.pop_all().close


def during(step_timer: StepTimer, section: Section, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not step_timer.measuring:
        return work(*args, **kwargs)
    previous = step_timer.switch(section)
    try:
        return work(*args, **kwargs)
    finally:
        step_timer.switch(previous)


def computing(step_timer: StepTimer, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    outer, step_timer.in_step = step_timer.in_step, True
    try:
        return during(step_timer, Section.COMPUTE, work, *args, **kwargs)
    finally:
        step_timer.in_step = outer


def backward(
    step_timer: StepTimer, loss: object, then: Section, work: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """For a sampled step. ``then``: the section that follows."""
    handle = patch_points.after_own_backward(loss, partial(step_timer.switch, Section.WAIT))  # type: ignore[arg-type]
    step_timer.switch(Section.COMPUTE)
    try:
        return work(*args, **kwargs)
    finally:
        step_timer.switch(then)
        if handle is not None:
            handle.remove()


def _waiting(step_timer: StepTimer, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if is_compiling() or not step_timer.measuring or not _is_ours(step_timer):
        return work(*args, **kwargs)
    if step_timer.stream is not None and torch.cuda.current_stream() != step_timer.stream:
        return work(*args, **kwargs)
    return during(step_timer, Section.WAIT, work, *args, **kwargs)


def _stream_waiting(step_timer: StepTimer, work: Callable[..., Any], stream: Any, /, *args: Any, **kwargs: Any) -> Any:
    if is_compiling() or step_timer.stream is None or stream != step_timer.stream or not _is_ours(step_timer):
        return work(stream, *args, **kwargs)
    # Until the first forward pass, a stream waits for a side stream's copy of the batch.
    return during(
        step_timer,
        Section.WAIT if step_timer.section >= Section.COMPUTE else Section.DATA,
        work,
        stream,
        *args,
        **kwargs,
    )


def _is_ours(step_timer: StepTimer) -> bool:
    return get_ident() == step_timer.thread or patch_points.in_backward()


def _forward(step_timer: StepTimer, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Compute goes on through the loss, up to the end of the backward pass or the next fetch."""
    if (
        not is_dynamo_compiling()
        and (step_timer.measuring or step_timer.awaiting_step)
        and get_ident() == step_timer.thread
    ):
        step_timer.resume()
        if step_timer.section == Section.HOST:
            step_timer.switch(Section.COMPUTE)
    return work(*args, **kwargs)


def _fabric_backward(step_timer: StepTimer, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_compiling() or get_ident() != step_timer.thread:
        return work(*args, **kwargs)
    step_timer.gap.begin()
    if not step_timer.measuring:
        return work(*args, **kwargs)
    return backward(step_timer, args[1] if len(args) > 1 else kwargs.get("tensor"), Section.HOST, work, *args, **kwargs)
