"""Reaches into each torch ``DataLoader`` of a loader, to seed its batches and to follow its workers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from lightning_collguard.resume import attributes
from lightning_collguard.resume.loaders import adapter_for, torch_loader, torchdata
from lightning_collguard.resume.position import Position, StateKind, WorkersRng
from lightning_collguard.resume.rng import RngStates, derive_seed
from lightning_collguard.resume.seeding import LocalSeeding
from lightning_collguard.resume.workers.draw_watch import DrawWatch
from lightning_collguard.resume.workers.pool import WorkerPool
from lightning_collguard.resume.workers.shared_memory import WorkerStart
from lightning_collguard.resume.workers.skipping import shares

ROOT = "0"
"""The path of the loader itself."""


def dataloaders_in(loader: object) -> dict[str, DataLoader[Any]]:
    """Return ``loader`` if it is a ``DataLoader``, and those that it wraps in this process, by their paths."""

    def has_workers(value: object) -> bool:
        return issubclass(type(value), DataLoader) and getattr(value, "num_workers", 0) > 0

    found = {id(loader): (ROOT, loader)}
    if not has_workers(loader):
        for member in attributes.walk((loader,), has_workers, variables=False):
            found.setdefault(id(member.value), (member.path, member.value))
    return {path: value for path, value in found.values() if issubclass(type(value), DataLoader)}  # type: ignore[misc]


@dataclass(frozen=True)
class PassHooks:
    """Holds what takes part in one pass: the workers' pools, and whatever else acts on the making of batches."""

    pass_number: int = 0
    pools: Mapping[str, WorkerPool] = field(default_factory=dict)
    persistent: tuple[str, ...] = ()
    """The paths of the loaders with persistent workers. One whose workers had started before us has no pool."""
    others: Sequence[Callable[[], AbstractContextManager[None]]] = ()
    """These seed the batches of loaders without workers, or watch for random draws."""
    in_every_fetch: bool = False
    """Each fetch needs :meth:`active`: it makes its batch in this process, or may start workers."""

    @contextmanager
    def active(self) -> Iterator[None]:
        """Take part in what the loader does in the block."""
        with ExitStack() as stack:
            for activate in (*(pool.active for pool in self.pools.values()), *self.others):
                stack.enter_context(activate())
            yield

    def workers_rng(self, *, at_end: bool = False) -> WorkersRng:
        """Return the states of each loader's persistent workers as this pass begins, or as the next one does."""
        number = self.pass_number + at_end
        return {
            path: self.pools[path].rng_at_start_of(number) if path in self.pools else None for path in self.persistent
        }


class LoaderHooks:
    """Makes the :class:`PassHooks` of each pass over one loader. Most loaders need none, and are left untouched."""

    def __init__(self, loader: object, *, seeded: bool) -> None:
        self.dataloaders = dataloaders_in(loader)
        self._loader = loader
        self.is_seeded = seeded
        self.watch: DrawWatch | None = None
        """Watches the pass that is resumed and the next. Set it before :meth:`prepare_resume`."""
        self._pools: dict[str, WorkerPool] = {}
        self._starts: dict[str, Mapping[int, WorkerStart]] = {}
        self._pass_number = 0

    @property
    def has_live_workers(self) -> bool:
        return any(map(torch_loader.has_live_workers, self.dataloaders.values()))

    def prepare_resume(self, position: Position, *, is_over: bool, skipped: int) -> int:
        """Have the workers begin the pass after next at ``position``. The next is only for starting them.

        Args:
            position: Its state, if it has one, is about to be loaded.
            is_over: The pass will be asked for no more batches.
            skipped: How many batches will be skipped by their indices.

        Returns:
            How many placeholders the workers will yield before their first real batch.
        """
        number = self._pass_number + 2
        self._starts, self._pools = {}, {}
        for path, loader in self.dataloaders.items():
            start = _worker_start(position, path, loader, skipped if path == ROOT else 0)
            next_start = WorkerStart(_usable_rng(position.workers_rng_at_end, path, loader) if is_over else None)
            self._starts[path] = {number: start, number + 1: next_start}
            if start.rng is not None or start.stream_states is not None or next_start.rng is not None:
                torch_loader.stop_workers(loader)
        return self._starts[ROOT][number].placeholders if ROOT in self._starts else 0

    def begin_pass(self, seed: int | None, *, stream_states: bool) -> PassHooks:
        """Return the hooks of the pass that the loader's next ``iter()`` begins.

        Args:
            seed: The pass's seed, with ``seed_batches``.
            stream_states: The loader's dataset is a Hugging Face stream whose state is exact.
        """
        self._pass_number += 1
        others: list[Callable[[], AbstractContextManager[None]]] = []
        if self.watch is not None and self._pass_number <= max(self._starts[ROOT]):
            others.append(partial(self.watch.active, self.dataloaders[ROOT]))
        for number, (path, loader) in enumerate(self.dataloaders.items()):
            own_seed = derive_seed(seed or 0, number)
            if loader.num_workers > 0:
                if pool := self._pool_for(path, stream_states=stream_states):
                    pool.begin_pass(self._pass_number, own_seed)
            elif self.is_seeded:
                start = self._starts.get(path, {}).get(self._pass_number) or WorkerStart()
                others.append(LocalSeeding(loader, own_seed, sum(start.made or ()) + start.skipped).active)
        opens_at_once = torch_loader.is_plain(self._loader) or torchdata.is_unchanged(self._loader)
        starts_workers_later = any(path != ROOT or not opens_at_once for path in self._pools)
        return PassHooks(
            pass_number=self._pass_number,
            pools=dict(self._pools),
            persistent=tuple(path for path, loader in self.dataloaders.items() if torch_loader.keeps_workers(loader)),
            others=others,
            in_every_fetch=bool(others) or starts_workers_later,
        )

    def _pool_for(self, path: str, *, stream_states: bool) -> WorkerPool | None:
        loader = self.dataloaders[path]
        pool = self._pools.pop(path, None)
        if pool is None or not pool.is_current:
            if self.is_seeded:
                torch_loader.stop_workers(loader)
            is_needed = self.is_seeded or stream_states or loader.persistent_workers
            if not is_needed or torch_loader.has_live_workers(loader):
                return None
            pool = WorkerPool(loader, self._starts.get(path, {}), seeded=self.is_seeded, stream_states=stream_states)
        self._pools[path] = pool
        return pool


def _worker_start(position: Position, path: str, loader: DataLoader[Any], skipped: int) -> WorkerStart:
    """Return how the workers of the ``DataLoader`` at ``path`` begin the pass that ``position`` lies in."""
    rng, state, workers = _usable_rng(position.workers_rng_at_start, path, loader), position.state, loader.num_workers
    if state is not None and position.kind_to_load is StateKind.LOADER:
        batches = state.batches - adapter_for(loader).batches_made_again(state.value)
        limits = state.made.get(path, [])
        is_known = workers and len(limits) == workers and sum(limits) >= batches
        return WorkerStart(rng, shares(batches, limits if is_known else [batches] * max(workers, 1)), skipped=skipped)
    if state is not None and path == ROOT:
        made, stream_states = zip(*state.value, strict=True)
        return WorkerStart(rng, made, stream_states if workers else None, skipped)
    return WorkerStart(rng, skipped=skipped)


def _usable_rng(saved: WorkersRng, path: str, loader: DataLoader[Any]) -> list[RngStates] | None:
    """Return the saved states of a loader's workers, if it still has as many, and they are still persistent."""
    states = saved.get(path)
    return states if states is not None and len(states) == loader.num_workers and loader.persistent_workers else None
