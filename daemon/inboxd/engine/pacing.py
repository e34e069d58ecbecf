"""The rate limit on handlers that answer each other.

A round is all the mail that waited in an inbox when its handler turned to it. A round costs a
token only if the handler answered the one before, so backlogs and one-way floods are free.
"""

import os
import time
from dataclasses import dataclass

from inboxd.engine.run import Run
from inboxd.values.address import is_file_name
from inboxd.values.notices import Notices, RateLimited
from inboxd.values.outcome import Outcome


@dataclass
class _Talk:
    tokens: float
    counted_at: float
    through: float = 0  # when this round began
    opener: Run | None = None  # its first, until that has been handled
    sender_file: tuple[int, int] | None = None
    answered: bool = False


def _sender_file(run: Run) -> tuple[int, int] | None:
    sender = run.events[0].sender
    try:
        status = os.stat(run.inbox._replace(member=sender).path) if is_file_name(sender) else None
    except OSError:
        return None
    return status and (status.st_ino, status.st_size)


class Pacer:
    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._talks: dict[tuple[int, int], _Talk] = {}
        self._warned: set[tuple[str, frozenset[str]]] = set()

    def objection(self, run: Run) -> Outcome | None:
        """The outcome that puts the run back, if it must wait."""
        limit, key = run.subscription.rate_limit, (run.stored.id, run.inbox_id)
        if not limit or (key in self._talks and run.claims[0].seen_at <= self._talks[key].through):
            return None
        now, event, inbox = time.monotonic(), run.events[0], run.inbox
        if len(self._talks) > 1000:
            self._talks = {i: t for i, t in self._talks.items() if now - t.counted_at < 60}
        talk = self._talks.setdefault(key, _Talk(limit, now))
        idle, talk.counted_at = now - talk.counted_at, now
        talk.tokens = min(limit, talk.tokens + idle * limit / 60)
        pair = inbox.team_folder, frozenset((inbox.member, event.sender))
        if idle > 2 * 60:  # even at a limit of 1, a loop comes round sooner
            self._warned.discard(pair)
        if talk.answered and not event.extra.get("ask"):  # an asker is a program that waits
            if talk.tokens < 1:
                if pair not in self._warned:
                    self._warned.add(pair)
                    who = run.stored.label, inbox.team, inbox.member, event.sender[:200]
                    self._notices.publish(RateLimited(*who, limit))
                return Outcome("held", "slowed as a loop", after=(1 - talk.tokens) * 60 / limit)
            talk.tokens -= 1
        talk.through, talk.opener, talk.answered = time.time(), run, False
        talk.sender_file = _sender_file(run)
        return None

    def handled(self, run: Run) -> None:
        talk = self._talks.get((run.stored.id, run.inbox_id))
        if talk and talk.opener is run:
            talk.opener, talk.answered = None, _sender_file(run) != talk.sender_file
