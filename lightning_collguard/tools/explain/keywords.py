"""This module finds the places in a large log that may hold an error, so that only their lines need to be parsed."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

_BLANKS = b" \t"
_REGEX_TOKEN = re.compile(
    r"(?P<repeat>(?:[?*+]|\{[\d,]+\})\??)"
    r"|(?P<group>\((?:\?P<\w+>|\?:|(?P<lookaround>\?<?[=!]))?)"
    r"|(?P<wildcard>\\\w|\[(?:\\.|[^\]])+\]|[.^$])"
    r"|\\?."
)


def keywords_of(pattern: str) -> list[str]:
    """Return plain strings, one of which is in every match of the regular expression ``pattern``.

    Spaces are dropped, as they are in the table of known errors.
    """
    return _keywords_of_group(_REGEX_TOKEN.finditer(pattern.replace(" ", "")))


def _keywords_of_group(tokens: Iterator[re.Match[str]]) -> list[str]:
    """Read ``tokens`` to the end of the current group, and return the best keywords of each of its alternatives."""
    keywords: list[str] = []
    choices = [[""]]  # any one of these lists would do for the current alternative; the last is still being read
    for token in tokens:
        if token[0] == ")":
            break
        if token[0] == "|":
            keywords += max(choices, key=_shortest)
            choices = [[""]]
        elif token["group"]:
            inner = _keywords_of_group(tokens)
            choices += [[""] if token["lookaround"] else inner, [""]]
        elif token["wildcard"]:
            choices += [[""], [""]]
        elif token["repeat"]:
            # What is repeated may be absent. It is the last character, or else the group or wildcard before.
            if text := choices[-1][0]:
                choices[-1:] = [[text[:-1]], [""]]
            else:
                choices[-2] = [""]
        else:
            choices[-1][0] += token[0][-1]
    return keywords + max(choices, key=_shortest)


def _shortest(keywords: list[str]) -> int:
    return min(map(len, keywords))


class KeywordSearch:
    """A keyword search finds every occurrence of many keywords in bytes, whatever spaces and tabs they hold."""

    def __init__(self, keywords: Iterable[str]) -> None:
        self._keywords = sorted({keyword.encode() for keyword in keywords})
        # Each keyword as 16-bit numbers: once for when it starts at an even offset, and once for an odd one.
        pairs = [
            np.frombuffer(keyword[skip:], "<u2", (len(keyword) - skip) // 2)
            for keyword in self._keywords
            for skip in (0, 1)
        ]
        self._pairs = np.concatenate(pairs)
        self._first_pairs = np.cumsum([0, *map(len, pairs[:-1])])

    def offsets(self, buffer: bytes) -> NDArray[np.intp]:
        """Return the offsets at which a keyword starts in ``buffer``, in rising order."""
        squeezed = buffer.translate(None, _BLANKS)
        found = np.fromiter(_find_all(self._possible_keywords(squeezed), squeezed), np.intp)
        if len(found):
            found.sort()
            data = np.frombuffer(buffer, np.uint8)
            blanks = np.flatnonzero((data == _BLANKS[0]) | (data == _BLANKS[1]))
            blanks -= np.arange(len(blanks))  # where each was removed from ``squeezed``
            found += np.searchsorted(blanks, found, side="right")
        return found

    def _possible_keywords(self, text: bytes) -> list[bytes]:
        """Return the keywords all of whose pairs of bytes occur in ``text``.

        Noting the pairs takes one pass over the text. It rules out most keywords, each of which would take another.
        """
        present = np.zeros(1 << 16, bool)
        present[np.frombuffer(text, "<u2", len(text) // 2)] = True
        possible = np.logical_and.reduceat(present[self._pairs], self._first_pairs).reshape(-1, 2).any(axis=1)
        return [self._keywords[index] for index in np.flatnonzero(possible)]


def _find_all(keywords: Iterable[bytes], text: bytes) -> Iterator[int]:
    for keyword in keywords:
        at = -1
        while (at := text.find(keyword, at + 1)) >= 0:
            yield at
