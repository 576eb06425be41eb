"""Defines what the leader tells every rank."""

from __future__ import annotations

from enum import Enum, IntEnum

from lightning_collguard._internals.protocol.messages import Message
from lightning_collguard._internals.utils.text import Spans

NO_LEADER = -1


class EvidenceLevel(IntEnum):
    """Says how much evidence the leader asks for. Each level includes those before it."""

    STACKS = 0
    HISTORIES = 1
    """The collectives in the flight recorder."""
    CALL_SITES = 2
    """Where each was called. On NCCL the first such dump holds the GIL for seconds."""


class SilentFault(str, Enum):
    """Lists the faults that make no rank wait. Each is reported once for the job."""

    DRIFT = "drift"
    KEYS = "keys"
    BATCHES = "batches"


class ShutdownCommand(Message, frozen=True):
    """Says that a fatal verdict has been reported, so each rank is to save what it can and exit."""

    silent: Spans = ()
    """Ranks that will not hear this, and that a rank on their host has to kill."""
    listeners: int = 0
    """How many ranks are expected to acknowledge it."""


class ControlMessage(Message, frozen=True):
    """Tells every rank what the leader has decided. It lies under one key, and whoever replaces it is the leader."""

    leader: int = NO_LEADER
    nonce: str = ""
    """This text differs in every message, which is how the ranks know that the leader lives."""
    readings: int = 0
    """How often a leader has read all heartbeats."""
    setup_checked: bool = False
    """The start-up checks have been made."""
    idle: bool = False
    """No rank is running, or waiting between runs, and no verdict is to come."""
    others_disconnected: bool = False
    """Rank 0 is the last one still connected."""
    steady: bool = False
    """Every rank has completed a step since it last extended its timeouts."""
    someone_waits: bool = False
    standstill: float = 0.0
    """The longest standstill in the job."""
    emergency_save: bool = False
    """A rank that raised is writing a checkpoint, or may be about to."""
    incident_pending: bool = False
    """A verdict is on its way, so a leader that lives is not to be replaced."""
    verdicts_given: int = 0
    """How many warnings have taken some rank's end into account. An exiting rank stays for the next one."""
    stalls_warned_of: int = 0
    """How many warnings of a standstill have been given."""
    warned: tuple[str, ...] = ()
    """Digests of the places in the code that have had a warning."""
    silent_faults: tuple[SilentFault, ...] = ()
    """The silent faults that have been reported."""
    request: int = 0
    """The number of the latest request for evidence."""
    asked: Spans = ()
    evidence_level: EvidenceLevel = EvidenceLevel.STACKS
    time_out: Spans = ()
    """Ranks whose wait is to fail now with torch's own error, as it would have with no guard."""
    longest_partial_phase: float = 0.0
    """Steady timeouts are widened for the longest phase that only some ranks entered between steps."""
    longest_step: float | None = None
    step_times_until: int = 0
    """Each rank sends its last sampled step times before this step, so that all ranks are scored on the same steps."""
    report_dir: str = ""
    attempt_id: str = ""
    """Names this attempt in the run's record, whichever rank writes that."""
    fatal_incident: str = ""
    """The file name of the verdict that ends the job. Once it is set, each training thread stops at its next step."""
    fatal_kind: str = ""
    command: ShutdownCommand | None = None
