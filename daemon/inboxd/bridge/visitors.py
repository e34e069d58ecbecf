"""Senders on other machines that no machine announces, and which mail goes back to them.

A visitor is not made a guest, since somebody here may use the same name. Only the answers to what
it sent are taken from its inbox.
"""

import json
import os
import time
from contextlib import suppress
from typing import Any

import inboxd
from inboxd.bridge.announcement import is_name
from inboxd.bridge.reconciler import MIRROR_MARK
from inboxd.bridge.stream import FORGET_AFTER
from inboxd.mailbox import remotes
from inboxd.runtime import disk, log
from inboxd.values.address import Address, is_glob, literally
from inboxd.values.entry import own_id_of
from inboxd.values.event import FROM_TEAM

_MOST_IDS = 1000  # for each visitor


def return_address_of(entry: dict[str, Any], team: str) -> Address | None:
    """Where an answer to this entry of `team` is written. None if it cannot be answered."""
    member, team = entry.get("from"), entry.get(FROM_TEAM) or team
    if not (is_name(member) and is_name(team)) or "@" in team:
        return None
    return Address(str(member).removesuffix(f"@{team}"), team)


class Visitors:
    """The content of `visitors.json`. One thread at a time may change it, and any may read it."""

    def __init__(self, state_dir: str) -> None:
        self._path, self._rosters = f"{state_dir}/{remotes.VISITORS}", inboxd.Rosters()
        self._known = remotes.read_visitors(state_dir)
        self.addresses = frozenset(self._known)

    def note(self, sender: Address, host: str, recipient: Address, entry: dict[str, Any]) -> None:
        """Call `save` before the entry is delivered, since its answer may come at once."""
        if sender not in self._known:
            teams = self._rosters.read(literally(sender.team))
            is_taken = any(t.lists(sender.member) or sender.member in t.unlisted for t in teams)
            self._known[sender] = remotes.Visitor(not is_taken)
            self.addresses = frozenset(self._known)
        if sender.team != recipient.team:
            self._make_team(sender.team)
        visitor = self._known[sender]
        visitor.heard_at, visitor.recipients[recipient.member] = time.time(), host
        visitor.messages[str(own_id_of(entry))] = host
        if len(visitor.messages) > _MOST_IDS:
            del visitor.messages[next(iter(visitor.messages))]

    def _make_team(self, team: str) -> None:
        """An answer to a sender of another team is written in that team, so it must be here.

        If the team cannot be made, the mail is delivered all the same, and an answer is refused.
        """
        if not is_glob(team) and not self._rosters.read(literally(team)):
            with suppress(inboxd.InboxdError):
                self._rosters.create(team, marks=[MIRROR_MARK])
                log.info("team_made", team=team)

    def save(self) -> None:
        stored = {str(address): vars(each) for address, each in self._known.items()}
        disk.save_private(self._path, json.dumps(stored).encode())

    def host_for(self, event: inboxd.Event) -> str | None:
        """The other machine, if any, that this message in a visitor's inbox is meant for."""
        visitor = self._known.get(Address(event.member, event.team))
        return visitor.host_for(event) if visitor else None

    def keep_up(self) -> None:
        """Forget those that have long been silent, and remove the empty teams made for them."""
        old = {a for a, each in self._known.items() if each.heard_at < time.time() - FORGET_AFTER}
        if old or (self._known and not os.path.exists(self._path)):
            self._known = {a: each for a, each in self._known.items() if a not in old}
            self.addresses = frozenset(self._known)
            self.save()
        for name in {each.team for each in old} - {each.team for each in self.addresses}:
            for team in self._rosters.read(literally(name)):
                if not team.members and os.path.exists(f"{team.root}/{name}/{MIRROR_MARK}"):
                    with suppress(inboxd.RefusedError):  # it has unread mail
                        inboxd.delete_team(name, roots=team.root)
