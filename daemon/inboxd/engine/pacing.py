"""The rate limit on handlers that answer each other.

A round is all the mail that waited in an inbox when its handler turned to it. A round costs a
token only if the handler answered the one before, so backlogs and one-way floods are free.
"""

import os
import time
from dataclasses import dataclass

from inboxd.engine import log
from inboxd.values.address import Inbox, is_file_name
from inboxd.values.event import Event

Pair = tuple[str, frozenset[str]]


@dataclass
class _Talk:
    tokens: float
    counted_at: float
    through: int = 0  # the last message of this round
    opener: int = 0  # its first, until that has been handled
    sender_file: tuple[int, int] | None = None
    answered: bool = False


def _sender_file(inbox: Inbox, sender: str) -> tuple[int, int] | None:
    try:
        status = os.stat(inbox._replace(member=sender).path) if is_file_name(sender) else None
    except OSError:
        return None
    return status and (status.st_ino, status.st_size)


class Pacer:
    def __init__(self, warned: set[Pair]) -> None:
        """Both sides of a loop share `warned`, so that it gets one warning."""
        self._talks: dict[Inbox, _Talk] = {}
        self._warned = warned

    def opens_round(self, inbox: Inbox, seq: int) -> bool:
        talk = self._talks.get(inbox)
        return talk is None or seq > talk.through

    def admit(
        self, inbox: Inbox, seq: int, last_seq: int, event: Event, limit: int, label: str
    ) -> float:
        """Open a round with this message and return 0, or return the seconds it must wait."""
        now = time.monotonic()
        if len(self._talks) > 1000:
            self._talks = {i: t for i, t in self._talks.items() if now - t.counted_at < 60}
        talk = self._talks.setdefault(inbox, _Talk(limit, now))
        idle, talk.counted_at = now - talk.counted_at, now
        talk.tokens = min(limit, talk.tokens + idle * limit / 60)
        pair = inbox.team_folder, frozenset((inbox.member, event.sender))
        if idle > 2 * 60:  # even at a limit of 1, a loop comes round sooner
            self._warned.discard(pair)
        if talk.answered and not event.extra.get("ask"):  # an asker is a program that waits
            if talk.tokens < 1:
                if pair not in self._warned:
                    self._warned.add(pair)
                    log.warning(
                        "rate_limited", subscription=label, team=inbox.team, member=inbox.member,
                        sender=event.sender[:200], rate_limit=limit,
                    )  # fmt: skip
                return (1 - talk.tokens) * 60 / limit
            talk.tokens -= 1
        talk.through, talk.opener, talk.answered = last_seq, seq, False
        talk.sender_file = _sender_file(inbox, event.sender)
        return 0

    def handled(self, inbox: Inbox, seq: int, event: Event) -> None:
        talk = self._talks.get(inbox)
        if talk and talk.opener == seq:
            talk.opener = 0
            talk.answered = _sender_file(inbox, event.sender) != talk.sender_file
