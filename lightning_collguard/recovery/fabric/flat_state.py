"""Shows a Fabric loop's ``state`` without nesting, since Fabric pickles an optimizer in a list or a dict whole."""

from __future__ import annotations

from collections.abc import ItemsView, Iterator, MutableMapping, ValuesView
from typing import Any

from lightning_collguard.resume.loaders.adapter import is_stateful

_MAX_DEPTH = 4


def flattened(state: MutableMapping[str, Any]) -> MutableMapping[str, Any]:
    """Return ``state``, or a view of it if one of its containers holds an object with a ``state_dict()``."""
    return _FlatView(state) if any(map(_holds_stateful, state.values())) else state


def inner_names(state: MutableMapping[str, Any]) -> set[str]:
    """Return the names in the result of :func:`flattened` that stand for members of containers."""
    return set(state) - set(state.whole) if isinstance(state, _FlatView) else set()


def from_whole_containers(saved: dict[str, Any]) -> dict[str, Any]:
    """Flatten the checkpoint of an earlier release, which pickled each container with the objects in it."""
    return {name: value.state_dict() if is_stateful(value) else value for name, value in _FlatView(saved).items()}


class _FlatView(MutableMapping[str, Any]):
    """Has ``state["optimizers"][0]`` under the name ``optimizers.0``."""

    def __init__(self, state: MutableMapping[str, Any]) -> None:
        self.whole = state
        self._nested = {name for name, value in state.items() if _holds_stateful(value)}

    def _places(self) -> dict[str, tuple[Any, Any]]:
        places: dict[str, tuple[Any, Any]] = {}
        for name in self.whole:
            places.update(_members(name, self.whole[name]) if name in self._nested else {name: (self.whole, name)})
        return places

    def items(self) -> ItemsView[str, Any]:
        """Walk the containers once. ``Mapping``'s own method would walk them for each name, in every step."""
        return self._flat_copy().items()

    def values(self) -> ValuesView[Any]:
        return self._flat_copy().values()

    def _flat_copy(self) -> dict[str, Any]:
        return {name: container[key] for name, (container, key) in self._places().items()}

    def __getitem__(self, name: str) -> Any:
        container, key = self._places()[name]
        return container[key]

    def __setitem__(self, name: str, value: object) -> None:
        container, key = self._places().get(name, (self.whole, name))
        if type(container) is not tuple:  # whose members cannot have changed
            container[key] = value

    def __delitem__(self, name: str) -> None:
        container, key = self._places()[name]
        del container[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._places())

    def __len__(self) -> int:
        return len(self._places())


def _keys(value: Any) -> list[Any]:
    return list(value) if type(value) is dict else [*range(len(value))] if type(value) in (list, tuple) else []


def _holds_stateful(value: Any, depth: int = 0) -> bool:
    members = (value[key] for key in _keys(value)) if depth < _MAX_DEPTH else ()
    return any(is_stateful(member) or _holds_stateful(member, depth + 1) for member in members)


def _members(name: str, container: Any) -> Iterator[tuple[str, tuple[Any, Any]]]:
    for key in _keys(container):
        if _holds_stateful(container[key]):
            yield from _members(f"{name}.{key}", container[key])
        else:
            yield f"{name}.{key}", (container, key)
