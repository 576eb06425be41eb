"""Present verdicts in the loggers' forms."""

from __future__ import annotations

from collections import deque

from lightning_collguard._internals.utils.text import name_ranks
from lightning_collguard.report import console, markdown
from lightning_collguard.report.document import Table
from lightning_collguard.report.files import Json
from lightning_collguard.report.loggers.entry import LogEntry

_COLUMNS = ("time", "step", "kind", "fatal", "culprits", "hosts", "summary", "fix")
_MAX_ROWS = 64


class VerdictLog:
    """Keeps the latest verdicts, since a table replaces the last one of its name."""

    def __init__(self) -> None:
        self._rows: deque[list[str | float]] = deque(maxlen=_MAX_ROWS)

    def add(self, incident: Json, path: str | None) -> LogEntry:
        """Return the entry for a new incident, which is filed at ``path``."""
        culprits = name_ranks(incident["culprits"]) if incident["culprits"] else ""
        hosts = sorted({host for group in incident["groups"] if group["culprit"] for host in group["hosts"]})
        summary, advice = console.short(incident["summary"]), console.short(incident["advice"])
        facts = [incident[name] for name in ("time", "step", "kind", "fatal")]
        self._rows.append([*facts, culprits, console.plain(", ".join(hosts)), summary, advice])
        # A card cannot be changed, so what a rescue has kept gets a card of its own.
        settled = {**incident, "kept": None} if (incident.get("kept") or {}).get("is_rescuing") else incident
        return LogEntry(
            incident["step"],
            texts={"incidents": markdown.render(console.describe_incident(settled, path))},
            tables={"incidents": Table(_COLUMNS, list(self._rows))},
            fatal=(console.plain(incident["headline"]), f"{summary} Fix: {advice}") if incident["fatal"] else None,
        )
