"""Removes credentials from text. Everything that the package prints, stores or sends passes through here."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Mapping
from typing import Any, TypeVar, cast

T = TypeVar("T")

HIDDEN = "***"
_SECRET_VARIABLE = re.compile(r"(SECRET|SECRET_ACCESS_KEY|TOKEN|PASSWORD|API_KEY|ACCOUNT_KEY|WEBHOOK)$")
_SHORTEST_SECRET_VALUE = 12
_IN_A_URL = r"[^\s'\"<>]"
_NAMES = (
    r"password|passwd|secret|signature|credential|(?:access|auth|api|session|security|hf|sas)[_-]?token|"
    r"(?:api|secret|access|account)[_-]?key|(?<![a-z_])token"
)
"""A name such as ``pad_token`` holds no secret."""
_PATTERNS = tuple(
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        # A password, which may hold a slash or an at sign. In a web address, a number before a slash is a port.
        rf"(https?://[^\s/:]{{0,200}}:)(?!\d+/|//){_IN_A_URL}{{1,300}}(?=@)",
        rf"((?<!http)(?<!https)://[^\s/:]{{0,200}}:)(?!//){_IN_A_URL}{{1,300}}(?=@)",
        # A token in place of a user. In other schemes, such as abfs, that is the name of a container.
        r"(https?://)[^\s/:@]{1,300}(?=@)(?![^\s/]*\*\*\*@)",
        # A query, which is where a signed URL has its signature, and the path of a chat's webhook.
        rf"((?:://|url: /){_IN_A_URL}{{0,2000}}?\?)(?=[\w.%-]+=){_IN_A_URL}+",
        rf"(hooks\.slack\.com/|/api/webhooks/){_IN_A_URL}+",
        r"(\b(?:Bearer|Authorization['\"]?: ['\"]?(?:Basic|Token)) )[\w.~+/=-]{8,}",
        # A value after its name: in quotes, bare, or as a command's argument.
        rf"((?:{_NAMES})['\"]?\s?[=:]\s?(['\"]))(?:(?!\2).){{6,500}}(?=\2)",
        rf"((?:{_NAMES})['\"]?\s?[=:]\s?['\"]?)[^\s'\"&,;(){{}}<>]{{6,}}",
        rf"(--[\w-]{{0,40}}?(?:{_NAMES})(?: |', '))(?!-)[^\s'\"]{{6,}}",
    )
)


def redact(text: str) -> str:
    """Return ``text`` without passwords in URLs, signed queries, named secrets, and those of the environment."""
    if len(text) >= _SHORTEST_SECRET_VALUE:
        for secret in _secrets_in_environment(len(os.environ)):
            text = text.replace(secret, HIDDEN)
        for pattern in _PATTERNS:
            text = pattern.sub(rf"\1{HIDDEN}", text)
    return text


def redact_all(content: T) -> T:
    """Return a copy of nested dicts, lists and tuples, with :func:`redact` applied to each text in them."""
    value: Any = content
    if isinstance(value, str):
        value = redact(value)
    elif isinstance(value, Mapping):
        value = {redact_all(key): redact_all(each) for key, each in value.items()}
    elif type(value) in (list, tuple):
        value = type(value)(map(redact_all, value))
    return cast(T, value)


@functools.lru_cache(maxsize=1)
def _secrets_in_environment(count: int) -> tuple[str, ...]:
    """Read the environment again only when a variable has been added, since a report holds thousands of texts."""
    values = (value.strip() for name, value in os.environ.copy().items() if _SECRET_VARIABLE.search(name))
    return tuple(value for value in values if len(value) >= _SHORTEST_SECRET_VALUE)
