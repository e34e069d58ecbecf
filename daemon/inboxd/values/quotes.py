"""Recognising a message's text in other text, so that an erased secret is not left there."""

import re
from collections.abc import Iterable

from inboxd.values.event import Event

_GAP = "[…]"
_SHORTEST_TEXT = 8  # a shorter one, such as "yes", is in too much that does not quote it
_LONG_WORD = 20
# An escape and a timestamp are matched apart, so that neither becomes part of a word.
_WORD = re.compile(r"\\[nrt]|\d{4}-\d\d-\d\dT\d\d|([\w+-]{6,})")


def _may_be_a_secret(word: str) -> bool:
    has_letters = any(map(str.isalpha, word))
    return has_letters and (len(word) >= _LONG_WORD or any(map(str.isdigit, word)))


class Quotes:
    """A quote is a whole text or summary, or a word of one that looks like a key or a password."""

    def __init__(self, mail: Iterable[Event]) -> None:
        said = [text.strip() for each in mail for text in (each.text, each.summary or "")]
        self._texts = [text for text in said if len(text) >= _SHORTEST_TEXT]
        self._words = {w for text in said for w in _WORD.findall(text) if _may_be_a_secret(w)}

    def removed_from(self, text: str) -> str:
        for each in self._texts:
            text = text.replace(each, _GAP)
        if not self._words:
            return text
        return _WORD.sub(lambda found: _GAP if found[1] in self._words else found[0], text)

    def are_in(self, text: str) -> bool:
        return self.removed_from(text) != text
