"""Handles what is special about the streams of Hugging Face ``datasets``, without importing that package."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

from lightning_collguard.resume import attributes

_STEPS_WITH_EXACT_STATE = frozenset(
    {
        "ArrowExamplesIterable",
        "CyclingMultiSourcesExamplesIterable",
        "ExamplesIterable",
        "FilteredExamplesIterable",
        "FormattedExamplesIterable",
        "MappedExamplesIterable",
        "RandomlyCyclingMultiSourcesExamplesIterable",
        "RebatchedArrowExamplesIterable",
        "RepeatExamplesIterable",
        "SelectColumnsIterable",
        "SkipExamplesIterable",
        "StepExamplesIterable",
        "TakeExamplesIterable",
        "VerticallyConcatenatedMultiSourcesExamplesIterable",
    }
)
"""The steps of a stream that go on exactly from their state. ``shuffle`` does not: its state lacks its buffer."""


def is_stream(dataset: object) -> bool:
    """Whether ``dataset`` is a ``datasets.IterableDataset`` that iterates in that package's own way."""
    iterate = getattr(type(dataset), "__iter__", None)
    return getattr(iterate, "__module__", None) == "datasets.iterable_dataset" and hasattr(dataset, "_ex_iterable")


def has_exact_state(stream: Any) -> bool:
    """Whether the stream goes on from its ``state_dict()`` just as it would have."""
    return hasattr(stream, "state_dict") and all(
        type(step).__name__ in _STEPS_WITH_EXACT_STATE
        and not inspect.iscoroutinefunction(getattr(step, "function", None))
        for step in _steps(stream._ex_iterable)
    )


def _steps(step: Any) -> Iterator[object]:
    yield step
    for source in [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", ()):
        yield from _steps(source)


def forget_state(stream: Any) -> None:
    """Have the stream's next pass start from its beginning. It would use a loaded state until its epoch changes."""
    stream._starting_state_dict = None


def forget_loaded_states(root: object) -> None:
    """Keep the streams in a loader or a dataset from using a state again that was loaded for an earlier pass."""
    for stream in [root, *(member.value for member in attributes.walk((root,), is_stream))]:
        if is_stream(stream):
            forget_state(stream)
