"""Reaches into each torch ``DataLoader`` of a loader, to seed its batches and to follow its workers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader

from lightning_collguard.resume import attributes
from lightning_collguard.resume.loaders import torch_loader, torchdata
from lightning_collguard.resume.position import Carried
from lightning_collguard.resume.rng import derive_seed
from lightning_collguard.resume.seeding import LocalSeeding
from lightning_collguard.resume.workers import agent
from lightning_collguard.resume.workers.pool import WorkerPool
from lightning_collguard.resume.workers.shared_memory import PassStart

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
    """What takes part in one pass."""

    tag: int = 0
    pools: Mapping[str, WorkerPool] = field(default_factory=dict)
    persistent: tuple[str, ...] = ()
    """The paths of the loaders with persistent workers. One whose workers had started before us has no pool."""
    seedings: tuple[LocalSeeding, ...] = ()
    in_every_fetch: bool = False
    """Each fetch needs :meth:`active`: it makes its batch in this process, or may start workers."""

    @contextmanager
    def active(self) -> Iterator[None]:
        """Take part in what the loader does in the block."""
        with ExitStack() as stack:
            for pool in self.pools.values():
                stack.enter_context(pool.active())
            for seeding in self.seedings:
                stack.enter_context(seeding.active())
            yield

    def carried_into(self, tag: int) -> dict[str, Carried | None]:
        """Return what each loader's persistent workers carry into the pass ``tag``."""
        return {path: self.pools[path].carried_into(tag) if path in self.pools else None for path in self.persistent}


class LoaderHooks:
    """Makes the :class:`PassHooks` of each pass over one loader. Most loaders need none, and are left untouched."""

    def __init__(self, loader: object, *, seeded: bool) -> None:
        self.dataloaders = dataloaders_in(loader)
        self._loader = loader
        self.is_seeded = seeded
        self._pools: dict[str, WorkerPool] = {}
        self._starts: Mapping[str, Mapping[int, PassStart]] = {}
        self._tag = 0

    @property
    def has_live_workers(self) -> bool:
        return any(map(torch_loader.has_live_workers, self.dataloaders.values()))

    def forget_loaded_states(self) -> None:
        """Keep the streams in the loader from using a state again that was loaded for an earlier pass."""
        agent.forget_loaded_states(self._loader)

    def plan(self, starts: Mapping[str, list[PassStart]], *, after: int) -> None:
        """Say how each loader's next passes begin, from ``after`` passes on. Its workers will be started anew."""
        first = self._tag + 1 + after
        self._starts = {path: dict(enumerate(each, first)) for path, each in starts.items()}
        self._pools = {}
        for path, each in starts.items():
            if any(start.carried is not None or start.stream_states is not None for start in each):
                torch_loader.stop_workers(self.dataloaders[path])

    def begin_pass(self, seed: int | None, *, stream_states: bool) -> PassHooks:
        """Return the hooks of the pass that the loader's next ``iter()`` begins.

        Args:
            seed: That of the pass, with ``seed_batches``.
            stream_states: The loader's dataset is a Hugging Face stream whose state is exact.
        """
        self._tag += 1
        seedings = []
        for number, (path, loader) in enumerate(self.dataloaders.items()):
            own_seed = derive_seed(seed or 0, number)
            if loader.num_workers > 0:
                if pool := self._pool_for(path, stream_states=stream_states):
                    pool.begin_pass(self._tag, own_seed)
            elif self.is_seeded:
                start = self._starts.get(path, {}).get(self._tag) or PassStart()
                seedings.append(LocalSeeding(loader, own_seed, sum(start.made or ()) + start.skipped))
        opens_at_once = torch_loader.is_plain(self._loader) or torchdata.is_unchanged(self._loader)
        starts_workers_later = any(path != ROOT or not opens_at_once for path in self._pools)
        return PassHooks(
            tag=self._tag,
            pools=dict(self._pools),
            persistent=tuple(path for path, loader in self.dataloaders.items() if torch_loader.keeps_workers(loader)),
            seedings=tuple(seedings),
            in_every_fetch=bool(seedings) or starts_workers_later,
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
