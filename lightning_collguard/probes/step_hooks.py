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
from lightning_collguard.probes.step_timer import COMPUTE, DATA, HOST, WAIT, Timeline


def install(timeline: Timeline, strategy: Any) -> Undo:
    """Raises where a place has moved: without every kind of wait, an innocent rank would look slow."""
    device = strategy.root_device
    timeline.device = device if device.type == "cuda" else None
    with ExitStack() as stack:
        for place in patch_points.waits(on_device=timeline.device is not None):
            stack.callback(wrap(*place, partial(_waiting, timeline)))
        if timeline.device is not None:
            stack.callback(wrap(*patch_points.stream_wait(), partial(_stream_waiting, timeline)))
        if hasattr(strategy, "lightning_module"):
            for place in patch_points.fetches(strategy):
                stack.callback(wrap(*place, partial(during, timeline, DATA)))
        else:
            stack.callback(wrap(*patch_points.fabric_forward(strategy), partial(_forward, timeline)))
            stack.callback(wrap(*patch_points.fabric_backward(strategy), partial(_fabric_backward, timeline)))
        gc.callbacks.append(timeline.on_gc)
        stack.callback(gc.callbacks.remove, timeline.on_gc)
        timeline.trusted = True
        return stack.pop_all().close


def during(timeline: Timeline, section: int, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not timeline.measuring:
        return work(*args, **kwargs)
    previous = timeline.switch(section)
    try:
        return work(*args, **kwargs)
    finally:
        timeline.switch(previous)


def computing(timeline: Timeline, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    outer, timeline.in_step = timeline.in_step, True
    try:
        return during(timeline, COMPUTE, work, *args, **kwargs)
    finally:
        timeline.in_step = outer


def backward(
    timeline: Timeline, loss: object, then: int, work: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """For a sampled step. ``then``: the section that follows."""
    handle = patch_points.after_own_backward(loss, partial(timeline.switch, WAIT))  # type: ignore[arg-type]
    timeline.switch(COMPUTE)
    try:
        return work(*args, **kwargs)
    finally:
        timeline.switch(then)
        if handle is not None:
            handle.remove()


def _waiting(timeline: Timeline, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if is_compiling() or not timeline.measuring or not _is_ours(timeline):
        return work(*args, **kwargs)
    if timeline.stream is not None and torch.cuda.current_stream() != timeline.stream:
        return work(*args, **kwargs)
    return during(timeline, WAIT, work, *args, **kwargs)


def _stream_waiting(timeline: Timeline, work: Callable[..., Any], stream: Any, /, *args: Any, **kwargs: Any) -> Any:
    if is_compiling() or timeline.stream is None or stream != timeline.stream or not _is_ours(timeline):
        return work(stream, *args, **kwargs)
    # Until the first forward pass, a stream waits for a side stream's copy of the batch.
    return during(timeline, WAIT if timeline.section >= COMPUTE else DATA, work, stream, *args, **kwargs)


def _is_ours(timeline: Timeline) -> bool:
    return get_ident() == timeline.thread or patch_points.in_backward()


def _forward(timeline: Timeline, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Compute goes on through the loss, up to the end of the backward pass or the next fetch."""
    if not is_dynamo_compiling() and (timeline.measuring or timeline.awaiting_step) and get_ident() == timeline.thread:
        timeline.resume()
        if timeline.section == HOST:
            timeline.switch(COMPUTE)
    return work(*args, **kwargs)


def _fabric_backward(timeline: Timeline, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_compiling() or get_ident() != timeline.thread:
        return work(*args, **kwargs)
    timeline.gap.begin()
    if not timeline.measuring:
        return work(*args, **kwargs)
    return backward(timeline, args[1] if len(args) > 1 else kwargs.get("tensor"), HOST, work, *args, **kwargs)
