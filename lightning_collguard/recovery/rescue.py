"""One rank's part in writing the state from memory, with no collective.

Each live rank posts an *offer*. The lowest of them makes the *plan*. The ranks that it names write, and the first of
those finishes the checkpoint and posts the *outcome*.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import msgspec

from lightning_collguard.compat import strategies
from lightning_collguard.compat.sharded_format import Item
from lightning_collguard.monitor import monitor
from lightning_collguard.recovery import failures, plan, writing
from lightning_collguard.recovery.folder import Checkpoint, CheckpointFolder, Kind
from lightning_collguard.recovery.gradient_order import GradientOrder
from lightning_collguard.recovery.job import Contents, Job, Place, Ranks
from lightning_collguard.recovery.mailbox import Mailbox
from lightning_collguard.recovery.memory import Snapshot
from lightning_collguard.recovery.plan import NothingNewError, Offer, Plan, RefusedError
from lightning_collguard.recovery.start import Start
from lightning_collguard.recovery.tensors import HostReader
from lightning_collguard.report import console
from lightning_collguard.timing import RecoveryBudget
from lightning_collguard.utils.text import name_ranks

BLOCKED = "blocked"
"""The topic of an offer with only a rank's places. The rank is still waited for, and its full offer replaces this."""

_BUDGET = RecoveryBudget()


class Outcome(msgspec.Struct, frozen=True):
    """What came of a rescue. With neither ``path`` nor ``refusal``, there was nothing new to save."""

    path: str | None = None
    step: int = 0
    refusal: str | None = None
    reseeded: tuple[int, ...] = ()
    """The ranks whose generators are not in the checkpoint."""
    warning: str | None = None

    def describe(self) -> str:
        if self.refusal:
            text = f"nothing was rescued, because {self.refusal}."
        elif self.path is None:
            text = "nothing needed rescuing: no step had updated the weights since the last checkpoint."
        else:
            text = f"rescued step {self.step:,} to {console.relative_to_cwd(self.path)}. The same command goes on."
        if self.reseeded:
            text += f" The generators of {name_ranks(self.reseeded)} were lost, and will be reseeded."
        return f"{text} Note that {self.warning}" if self.warning else text


class _Share(msgspec.Struct, frozen=True):
    """What a rank has written of a sharded state, or why it could not."""

    items: list[Item] = []
    refusal: str | None = None


class _Order(msgspec.Struct, frozen=True):
    """The plan, with the checkpoint that has been claimed for it."""

    plan: Plan
    checkpoint: Checkpoint
    failed_on: str | None


@dataclass(frozen=True)
class Context:
    """What every rescue of one attempt has in common."""

    job: Job
    ranks: Ranks
    folder: CheckpointFolder
    start: Start
    reader: HostReader
    gradient_order: GradientOrder
    keep: int

    def mailbox(self, name: str) -> Mailbox:
        """Return this rank's way to the messages of the rescue ``name``."""
        return Mailbox(self.folder, self.folder.work_path(self.start.run, name), self.ranks.rank)


def encode_positions(places: Mapping[int, Place]) -> dict[int, bytes]:
    """Return the rank's position at each boundary, as an offer holds them."""
    positions = {}
    for number, place in places.items():
        with suppress(Exception):  # the rank's generators are then reseeded
            positions[number] = place.position()
    return positions


class Rescue:
    """Offers a snapshot, and sees the rescue through. Its methods block, and may be called from several threads.

    Args:
        context: The attempt.
        name: The same on the ranks that are to work together.
        snapshot: This rank's state.
        kind: That of the checkpoint. It is ``RESCUE`` all the same if any rank has failed.
        saved_updates: How many updates the newest checkpoint has had; see :func:`plan.choose`.
    """

    def __init__(self, context: Context, name: str, snapshot: Snapshot, kind: Kind, saved_updates: int) -> None:
        self.outcome: Outcome | None = None
        self.is_author = False
        """This rank has posted the outcome."""
        self.has_offered = False
        self.is_sharded = snapshot.is_sharded
        self._context = context
        self._rank = context.ranks.rank
        self._snapshot = snapshot
        self._batch = context.job.describe_batch()
        self._kind = kind
        self._saved_updates = saved_updates
        self._mailbox = context.mailbox(name)
        self._writer = writing.Writer(context.job, context.folder, context.reader, self._mailbox.made_progress)
        self._lock = threading.RLock()

    def report_progress_to(self, callback: Callable[[], None]) -> None:
        """Call ``callback``, as well as those that were given earlier, whenever this rank or another shows progress."""
        self._mailbox.listeners.append(callback)

    def offer(self, *, can_write: bool = True) -> None:
        """Post what this rank holds, once."""
        with self._lock, suppress(OSError):  # finish() tries again, and reports the error
            self._offer(can_write=can_write)

    def all_have_offered(self, patience: float) -> bool:
        with self._lock, suppress(OSError):
            return self._mailbox.wait(lambda: self._offerers() >= set(self._context.start.peers), patience)
        return False

    def finish(
        self, absent: Collection[int], patience: float = _BUDGET.for_offers, *, needs_all: bool = False
    ) -> Outcome:
        """Take part up to the end, and return the outcome.

        Args:
            absent: Ranks that need not be waited for.
            patience: How long to wait for any other rank's offer.
            needs_all: Refuse unless every rank has offered.
        """
        with self._lock:
            if self.outcome is None:
                try:
                    self._offer(can_write=True)
                    self.outcome = self._take_part(set(self._context.start.peers) - set(absent), patience, needs_all)
                except Exception as error:
                    self.is_author = True
                    self.outcome = Outcome(refusal=self._describe_error(error))
                self._snapshot = Snapshot({})  # its tensors may fill a device that the script goes on to use
            return self.outcome

    def _offer(self, *, can_write: bool) -> None:
        if self.has_offered:
            return
        snapshot, context = self._snapshot, self._context
        self._mailbox.made_progress()
        positions = encode_positions(snapshot.places)
        has_replicas = context.ranks.size > snapshot.parts
        offer = Offer(
            rank=self._rank,
            positions=positions,
            problem=snapshot.problem,
            updates=snapshot.updates,
            boundary=snapshot.boundary if snapshot.boundary in positions else None,
            is_provisional=snapshot.is_provisional,
            step=snapshot.places[max(snapshot.places)].step if snapshot.places else context.job.step,
            batch=self._batch,
            checksum=context.reader.checksum(snapshot.weights, self._mailbox.made_progress) if has_replicas else 0,
            part=snapshot.part,
            parts=snapshot.parts,
            has_failed=self._kind is Kind.RESCUE,
            knows_of_drift=monitor.drift_reported(),
            can_write=can_write,
        )
        if snapshot.contents is not None and not snapshot.is_valid():
            offer = msgspec.structs.replace(
                offer, updates=None, boundary=None, problem="was still updating its weights"
            )
        self._mailbox.post(f"{'offer' if can_write else 'left'}-{self._rank}", offer)
        self.has_offered = True

    def _offerers(self) -> set[int]:
        return self._mailbox.senders("offer") | self._mailbox.senders("left")

    def _offers(self) -> list[Offer]:
        mailbox = self._mailbox
        topics = {rank: topic for topic in (BLOCKED, "offer", "left") for rank in mailbox.senders(topic)}
        return [mailbox.read(f"{topics[rank]}-{rank}", Offer) for rank in sorted(topics)]

    def _take_part(self, expected: set[int], patience: float, needs_all: bool) -> Outcome:
        mailbox = self._mailbox

        def is_decided() -> bool:
            return not mailbox.names.isdisjoint({"plan", "outcome"})

        mailbox.wait(lambda: is_decided() or self._offerers() >= expected, patience)
        first = min({self._rank, *(mailbox.senders("offer") & expected)})
        if not is_decided() and first == self._rank:
            self._decide(expected - self._offerers() if needs_all else set())
        if not mailbox.wait(is_decided, _BUDGET.for_writers):
            raise RefusedError(f"rank {first}, which was to lead the rescue, fell silent")
        writers: tuple[int, ...] = ()
        if "outcome" not in mailbox.names:
            order = mailbox.read("plan", _Order)
            writers = order.plan.writers
            if self._rank == writers[0]:
                return self._post(self._write_checkpoint(order))
            if self._rank in writers:
                mailbox.post(f"share-{self._rank}", self._write_share(order))
        if not mailbox.wait(lambda: "outcome" in mailbox.names, _BUDGET.for_writers):
            raise RefusedError(f"rank {writers[0]} fell silent while it was writing")
        return mailbox.read("outcome", Outcome)

    def _decide(self, missing: set[int]) -> None:
        """Post the plan, or else the outcome."""
        context, offers = self._context, self._offers()
        failed = [offer for offer in offers if offer.has_failed]
        failed_on, warning = None, None
        if failed:
            first = min(failed, key=lambda offer: offer.step)
            failed_on = first.batch
            with suppress(OSError):
                failures.record(context.folder, first.step, first.batch)
            warning = failures.warning(context.folder)
        try:
            if missing:
                raise RefusedError(f"{name_ranks(missing)} did not answer")
            chosen = plan.choose(offers, context.ranks.size, self._saved_updates)
            # Hosts that share no disk each write a rescue. Equal weights make those count as the same checkpoint.
            identity = f"{context.start.run}-{chosen.boundary}-{chosen.checksum}"
            kind, orders = Kind.RESCUE if failed else self._kind, context.gradient_order.orders
            checkpoint = context.folder.claim(chosen.step, kind, identity=identity, gradient_orders=orders)
        except NothingNewError:
            self._post(Outcome(warning=warning))
        except Exception as error:
            self._post(Outcome(refusal=self._describe_error(error), warning=warning))
        else:
            self._mailbox.post("plan", _Order(chosen, checkpoint, failed_on))

    def _post(self, outcome: Outcome) -> Outcome:
        self.is_author = True
        self._mailbox.post("outcome", outcome)
        return outcome

    def _write_checkpoint(self, order: _Order) -> Outcome:
        """Write this rank's share, wait for the others', and finish the checkpoint."""
        context, checkpoint = self._context, order.checkpoint
        folder, run = context.folder, context.start.run
        warning = failures.warning(folder) if order.failed_on else None
        boundary = order.plan.boundary
        try:
            positions = {
                offer.rank: offer.positions[boundary] for offer in self._offers() if boundary in offer.positions
            }
            assert self._snapshot.contents is not None
            contents = replace(self._snapshot.contents, positions=positions)
            path = folder.partial_path(run, checkpoint.name)
            if self._snapshot.is_sharded:
                self._write_sharded(order, contents, path)
            else:
                self._writer.write_file(contents, path)
            self._check_still_valid()
            folder.commit(run, checkpoint)
        except Exception as error:
            folder.abandon(run, checkpoint)
            return Outcome(refusal=self._describe_error(error), warning=warning)
        with suppress(OSError):
            folder.prune(run, context.keep)
        reseeded = tuple(rank for rank in range(context.ranks.size) if rank not in positions)
        return Outcome(folder.path(checkpoint.name), checkpoint.step, reseeded=reseeded, warning=warning)

    def _write_sharded(self, order: _Order, contents: Contents, path: str) -> None:
        context, mailbox, writer = self._context, self._mailbox, self._writer
        shards_folder = self._shards_folder(order)
        as_folder = strategies.saves_shards(context.job.strategy)
        rest = context.job.build_checkpoint(contents) if as_folder else {}
        state = context.job.take_sharded_part(rest) if as_folder else {**contents.modules, **contents.optimizers}
        items = writer.write_shards(state, shards_folder, self._rank)
        others = order.plan.writers[1:]
        if not mailbox.wait(lambda: mailbox.senders("share") >= set(others), _BUDGET.for_writers):
            raise RefusedError(f"{name_ranks(set(others) - mailbox.senders('share'))} fell silent while writing shards")
        for rank in others:
            share = mailbox.read(f"share-{rank}", _Share)
            if share.refusal:
                raise RefusedError(f"on rank {rank}, {share.refusal}")
            items += share.items
        items = writing.merge(items)
        if as_folder:
            writer.finish_folder(items, rest, path)
            return
        whole = writer.put_together(items, shards_folder)
        modules = {name: whole[name] for name in contents.modules}
        optimizers = {name: {"state": {}, **whole[name]} for name in contents.optimizers}
        writer.write_file(replace(contents, modules=modules, optimizers=optimizers), path)
        context.folder.remove(shards_folder)

    def _write_share(self, order: _Order) -> _Share:
        """Write the shards of a rank that is not the first writer."""
        job, contents = self._context.job, self._snapshot.contents
        try:
            assert contents is not None
            state = {**contents.modules, **contents.optimizers}
            if strategies.saves_shards(job.strategy):
                state = job.take_sharded_part(job.build_checkpoint(replace(contents, positions={})))
            items = self._writer.write_shards(state, self._shards_folder(order), self._rank)
            self._check_still_valid()
        except Exception as error:
            return _Share(refusal=self._describe_error(error))
        return _Share(items)

    def _shards_folder(self, order: _Order) -> str:
        folder, run = self._context.folder, self._context.start.run
        if strategies.saves_shards(self._context.job.strategy):
            return folder.partial_path(run, order.checkpoint.name)
        return folder.work_path(run, f"shards-{order.checkpoint.number}")

    def _check_still_valid(self) -> None:
        if not self._snapshot.is_valid():
            raise RefusedError(f"the weights of rank {self._rank} changed while they were being written")

    def _describe_error(self, error: Exception) -> str:
        if isinstance(error, RefusedError):
            return str(error)
        if strategies.is_write_error(error):
            return f"{self._context.folder.dirpath} could not be written: {strategies.describe_write_error(error)}"
        return f"it failed with {type(error).__name__}: {str(error).partition(chr(10))[0]}"
