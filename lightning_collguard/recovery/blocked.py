"""Speaks for a rank that cannot read its own state, so that another rank's rescue still resumes exactly.

Behind a hung collective, the training thread can block the GPU's driver for every thread: by ``tensor.cpu()``, or by
calling a kernel that has yet to be loaded. The rank's place in the data and its generators are on the host, so it can
still give those.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from lightning_collguard.recovery.job import Place
from lightning_collguard.recovery.plan import Offer
from lightning_collguard.recovery.rescue import BLOCKED, Context, Outcome, encode_positions
from lightning_collguard.timing import RecoveryBudget


def offer_places(
    context: Context,
    name: str,
    places: Mapping[int, Place],
    made_progress: Callable[[], None],
    is_unblocked: Callable[[], bool],
) -> Outcome | None:
    """Offer only this rank's places to the rescue ``name``, and wait for what the other ranks make of it.

    Returns ``None`` as soon as ``is_unblocked`` says that the rank takes part itself.
    """
    rank = context.ranks.rank
    problem = "could not read its state"
    if context.job.strategy.root_device.type == "cuda":
        problem += ", most likely because the hang has blocked its GPU"
    mailbox = context.mailbox(name)
    mailbox.listeners.append(made_progress)
    mailbox.post(f"{BLOCKED}-{rank}", Offer(rank, encode_positions(places), problem, can_write=False))
    mailbox.wait(lambda: is_unblocked() or "outcome" in mailbox.names, RecoveryBudget().for_writers)
    if is_unblocked():
        return None
    if "outcome" in mailbox.names:
        return mailbox.read("outcome", Outcome)
    return Outcome(refusal=f"rank {rank} {problem}, and no rank that shares its folder wrote it")
