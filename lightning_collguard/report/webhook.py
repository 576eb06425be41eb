"""Posts verdicts and restarts to the URL in ``COLLGUARD_WEBHOOK``, as JSON that Slack accepts.

The URL is a secret, so no message holds it, or the text of an error that might.
"""

from __future__ import annotations

import atexit
import html
import json
import os
import socket
import time
import urllib.request
from concurrent.futures import Future, wait

from lightning_collguard._internals.utils.log import log_once
from lightning_collguard._internals.utils.secrets import redact
from lightning_collguard._internals.utils.worker import Worker
from lightning_collguard.report.console import plain, short
from lightning_collguard.report.files import Json

VARIABLE = "COLLGUARD_WEBHOOK"
DEADLINE = 3.0
"""A post gets this many seconds."""
_MAX_CHARS = 3000

_posts: dict[Future[None], float] = {}
"""The posts that are under way, with their deadlines."""


def post(event: str, message: str, **fields: object) -> None:
    """Start a post, if the variable is set. This neither blocks nor raises."""
    if not (url := os.environ.get(VARIABLE, "").strip()):
        return
    host, job = socket.gethostname(), os.environ.get("SLURM_JOB_ID")
    origin = f"SLURM job {job} on {host}" if job else host
    # Slack reads <...> as a link or a mention.
    text = html.escape(redact(plain(f"collguard ({origin}): {message}"))[:_MAX_CHARS], quote=False)
    body = json.dumps({"text": text, "event": event, "host": host, **fields}).encode()
    future = Worker("webhook").submit(lambda: _send(url, body))
    _posts[future] = time.monotonic() + DEADLINE
    future.add_done_callback(lambda done: _posts.pop(done, None))


def post_verdict(incident: Json) -> None:
    """Post an incident's headline, summary and advice."""
    outcome = "ending the job" if incident["fatal"] else "the job goes on"
    message = f"{incident['headline']}; {outcome}\n{short(incident['summary'])}\nFix: {short(incident['advice'])}"
    post("verdict", message, **{name: incident[name] for name in ("kind", "culprits", "fatal", "step")})


def flush() -> None:
    """Wait for the posts that are under way, until their deadlines. The process is about to exit."""
    if posts := _posts.copy():
        wait(posts, max(max(posts.values()) - time.monotonic(), 0))


def _send(url: str, body: bytes) -> None:
    problem = "it is not an http or https URL"
    if url.lower().startswith(("http://", "https://")):
        try:
            request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
            urllib.request.urlopen(request, timeout=DEADLINE).close()
            return
        except Exception as error:
            cause = getattr(error, "reason", error)
            problem = f"HTTP status {error.code}" if hasattr(error, "code") else type(cause).__name__
    log_once(VARIABLE, f"warning: cannot post to {VARIABLE} ({problem}).")


atexit.register(flush)
