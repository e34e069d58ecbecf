"""Where mail goes once it has crossed: into its inbox, or else aside until it can.

Nothing that is set aside is ever deleted. Good mail is in `set-aside/TEAM/MEMBER/`, and is put
back as soon as that member lives here. Whatever was malformed or over a limit is in `set-aside/`
itself, and is tried again at each start. Each file is a NATS message, label and all.
"""

import os
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import inboxd
from inboxd import Settings
from inboxd.bridge import envelope
from inboxd.bridge.directory import Directory
from inboxd.bridge.envelope import Label
from inboxd.bridge.visitors import return_address_of
from inboxd.engine.tasks import TaskState, unanswered
from inboxd.mailbox import remotes
from inboxd.runtime import disk, log
from inboxd.values.address import Address, Inbox, is_glob, is_our_name, literally, name_matches
from inboxd.values.entry import Entry
from inboxd.values.event import (
    FROM_TEAM,
    OWN_ID,
    PRIORITY,
    QUIET,
    REPLY_TO_OWN_ID,
    THREAD,
    VIA,
    for_auto_reply,
    make_event,
    other_team_of,
    own_id,
)
from inboxd.values.outcome import may_be_answered
from inboxd.values.protocol import UNANSWERED, Dialect, needs_verdict, protocol_entry
from inboxd.values.times import format_timestamp, parse_timestamp

_PUT_BACK_AT_ONCE = 64
# A sender that pauses for half as long in the middle of an entry sends all of it again.
_SLICES_KEPT_FOR = 600.0
_TOLD_WITHIN = 7 * 86400.0  # well within the 30 days for which a machine knows a repeat


class Letter(NamedTuple):
    """A whole entry that has crossed."""

    label: Label
    body: bytes
    entry: dict[str, Any]


class Landing:
    """Its methods block, raise FileError, and must be called one at a time.

    Only `open` may be called from the event loop, with a message that is a whole entry.
    """

    def __init__(self, directory: Directory, settings: Settings, importer: inboxd.Importer) -> None:
        self._directory, self._settings, self._importer = directory, settings, importer
        self._rosters = inboxd.Rosters()
        self._aside = f"{settings.state_dir}/{remotes.SET_ASIDE}"
        self._arriving = f"{settings.state_dir}/{remotes.ARRIVING}"
        self._last_name = 0

    def open(self, label: Label, piece: bytes) -> Letter | None:
        """The letter that this slice ends, if it ends one. Raises ValueError if it is no good."""
        if label.size > self._settings.limits.max_inbox_bytes:
            raise ValueError("it is larger than max_inbox_bytes")
        body = piece if len(piece) == label.size else self._join(label, piece)
        if body is None:
            return None
        self._importer.check(entry := envelope.entry_in(label, body))
        return Letter(replace(label, start=0), body, entry)

    def _join(self, label: Label, piece: bytes) -> bytes | None:
        """Add a slice to those before it. They are on disk so that the server can let them go.

        An entry therefore crosses even if the stream cannot hold all of it, or the link breaks.
        """
        path = f"{self._arriving}/{label.digest}"
        with disk.naming(path, "write"):
            os.makedirs(self._arriving, 0o700, exist_ok=True)
            with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
                if file.seek(0, os.SEEK_END) < label.start:
                    return None  # with no confirmation, the sender sends all of it again
                file.seek(label.start)
                file.write(piece)
                file.flush()
                disk.sync(file.fileno())
                if label.start + len(piece) < label.size:
                    return None
                file.seek(0)
                return file.read(label.size)

    def remove_old_slices(self) -> None:
        """Call this only while the stream has nothing for us, or the rest might be there."""
        with suppress(OSError):
            long_ago = time.time() - _SLICES_KEPT_FOR
            old = [p for p in remotes.files_in(self._arriving) if os.path.getmtime(p) < long_ago]
            for path in old:
                os.unlink(path)
            if old:
                log.info("slices_dropped", count=len(old))

    def is_wanted(self, address: Address) -> bool:
        """Whether we write to this inbox: that of a member we announce, or of a known sender."""
        directory, (member, team) = self._directory, address
        if str(address) in directory.memory.past.callers or address in directory.visitors.addresses:
            return True
        if not (announced := directory.view.announcement.teams.get(team)):
            return directory.view.announcement.covers(member, team)  # the team was deleted here
        known = directory.memory.teams.get(team)
        # Mail may have been on its way when the member moved to another machine. We accept it,
        # and `outbound` passes it on.
        has_moved = known and member in known.former and member in known.guests
        return bool(has_moved) or member in announced.members

    def land(self, address: Address, letters: Sequence[Letter]) -> None:
        """When this returns, the letters are on disk here, and the server can let them go."""
        if not self.is_wanted(address):
            cause = "it is for a member that this machine did not announce"
        else:
            try:
                self._put_back(address)
                self._add(address, letters)
                if self._has_team(address.team) or self._was_a_session(letters[0].label):
                    return
                cause = "its team is not here"
            except inboxd.UsageError as error:  # a name like a glob, whose inbox has gone
                cause = str(error)
        for label, body, _ in letters:
            self._save(self._folder_of(address), label.on(body), cause)

    def _has_team(self, team: str) -> bool:
        known = self._directory.memory.teams.get(team)
        if known and os.path.isdir(f"{known.root}/{team}"):
            return True
        return bool(self._rosters.read(literally(team)))

    def _was_a_session(self, label: Label) -> bool:
        """Claude Code's teams end with their sessions, so late mail for one needs nobody's care."""
        addresses = self._directory.view.announcement.addresses
        teams = [each.team for each in addresses if name_matches(label.team, each.team)]
        sender = self._directory.memory.others.get(label.host)
        theirs = sender.teams.get(label.team) if sender else None
        return bool(teams) and all(map(is_glob, teams)) and (not theirs or theirs.is_claudes)

    def _add(self, address: Address, letters: Sequence[Letter]) -> None:
        directory = self._directory
        strangers = [
            (sender, each)
            for each in letters
            if (sender := return_address_of(each.entry, address.team))
            and not directory.home_of(sender)
        ]
        for sender, (label, _, entry) in strangers:
            # Mail that was passed on is answered by way of the first machine that had it.
            if (host := next(iter(via_of(entry)), label.host)) not in directory.own_names:
                directory.visitors.note(sender, host, address, entry)
        if strangers:
            directory.visitors.save()
        self._importer.add(str(address), [self._as_it_lands(each) for each in letters])

    def _as_it_lands(self, letter: Letter) -> dict[str, Any]:
        """Mail that has been here before and left must not be taken for a repeat when it returns.

        Its timestamp is part of its identity, so that is put forward by a millisecond. Its id
        stays, since an answer names it by that.
        """
        directory, (label, _, entry) = self._directory, letter
        names, via = directory.own_names, via_of(entry)
        if not names.intersection(via):
            sender = return_address_of(entry, label.team)
            is_second_leg = via or label.host in names
            if not (is_second_leg and sender and directory.sends_from_here(sender)):
                return entry
        if isinstance(stamp := entry.get("timestamp"), str) and (at := parse_timestamp(stamp)):
            return entry | {"timestamp": format_timestamp(at + 0.0015)}
        return entry | {
            OWN_ID: envelope.digest_of(label.address, envelope.body_of(via) + letter.body)
        }

    def _folder_of(self, address: Address) -> str:
        return f"{self._aside}/{address.team}/{address.member}"

    def set_aside(self, data: bytes, cause: str) -> None:
        """Keep a message that is no good."""
        self._save(self._aside, data, cause)

    def _save(self, folder: str, data: bytes, cause: str) -> None:
        self._last_name = max(self._last_name + 1, time.time_ns())  # the names keep the order
        with disk.naming(self._aside, "write"):
            disk.make_private(self._aside)
        disk.save_private(path := f"{folder}/{self._last_name}", data)
        log.warning("set_aside", file=path, cause=cause)

    def put_back(self) -> None:
        """Deliver all that was set aside for members that live here now."""
        failures = []
        for address in remotes.set_aside_for(self._settings.state_dir):
            try:
                if self.is_wanted(address):
                    self._put_back(address)
            except inboxd.InboxdError as error:
                failures.append(error)
        if failures:
            raise failures[0]

    def _put_back(self, address: Address) -> None:
        folder = self._folder_of(address)
        if not (os.path.isdir(folder) and self._has_team(address.team)):
            return
        with disk.naming(folder, "empty"):
            paths = remotes.files_in(folder)
            for at in range(0, len(paths), _PUT_BACK_AT_ONCE):
                letters = {}
                for path in paths[at : at + _PUT_BACK_AT_ONCE]:
                    if letter := self._reopen(path):
                        letters[path] = letter
                    else:
                        os.rename(path, f"{self._aside}/{os.path.basename(path)}")
                self._add(address, list(letters.values()))
                if not self._has_team(address.team):
                    return
                for path in letters:
                    os.unlink(path)
        with suppress(OSError):
            for unfinished in {*Path(folder).iterdir()} - {*map(Path, remotes.files_in(folder))}:
                unfinished.unlink()  # a kill left it, and the server still had that message
            os.rmdir(folder)
            os.rmdir(os.path.dirname(folder))
        if paths:
            log.info("put_back", address=str(address), count=len(paths))

    def notices(self, told: set[str]) -> list[tuple[str, Address, str, Entry]]:
        """Word for the senders of what is set aside, less the files that have been `told` of.

        Each has its file, the sender, that one's machine, and the entry. The entry follows from the
        file alone, so the other machine drops it if it is sent again after a restart.
        """
        found = []
        for address in remotes.set_aside_for(self._settings.state_dir):
            for path in remotes.files_in(self._folder_of(address)):
                if path in told or (self.is_wanted(address) and self._has_team(address.team)):
                    continue
                with suppress(OSError):
                    at, letter = os.path.getmtime(path), self._reopen(path)
                    sender = letter and return_address_of(letter.entry, address.team)
                    is_recent = at > time.time() - _TOLD_WITHIN
                    if letter and sender and is_recent and (entry := self._notice(letter, at)):
                        found.append((path, sender, letter.label.host, entry))
                    else:
                        told.add(path)
        return found

    def _notice(self, letter: Letter, at: float) -> Entry | None:
        """None for mail that is itself a notice, or two machines could tell each other for ever."""
        label, host = letter.label, self._directory.host
        event = make_event(Inbox(self._settings.roots[0], *label.address[::-1]), "", letter.entry)
        if not (may_be_answered(event) or needs_verdict(event)):
            return None
        cause = f"it is set aside on the machine {host}, until {label.member} is there again"
        its_id = str(uuid.uuid5(uuid.NAMESPACE_OID, f"{label.digest} set aside"))
        keys = for_auto_reply(its_id, []) | {
            "from": label.member, "timestamp": (stamp := format_timestamp(at)),
            "text": f"inboxd: {label.member} has not had your mail: {cause}.",
            THREAD: event.thread, FROM_TEAM: label.team if other_team_of(event) else None,
            PRIORITY: QUIET if event.priority == QUIET else None,
        }  # fmt: skip
        if event.is_task:
            text, payload = unanswered(event, TaskState.STALLED, cause)
            head = {"requestId": its_id, "from": label.member, "timestamp": stamp}
            keys |= protocol_entry(Dialect.CLAUDE_CODE, UNANSWERED, text, payload, head)
            keys[REPLY_TO_OWN_ID] = own_id(event)
        return {key: value for key, value in keys.items() if value is not None}

    def _reopen(self, path: str) -> Letter | None:
        with suppress(ValueError):
            return self.open(*envelope.unpack(Path(path).read_bytes()))
        return None

    def try_the_rest_again(self) -> None:
        """What was over a limit may be good now, since the limit may have been raised."""
        parts: dict[str, list[str]] = {}
        with disk.naming(self._aside, "read"):
            for path in remotes.files_in(self._aside):
                with suppress(ValueError):
                    label, piece = envelope.unpack(Path(path).read_bytes())
                    parts.setdefault(label.digest, []).append(path)
                    if letter := self.open(label, piece):
                        data, cause = letter.label.on(letter.body), "it is about to be put back"
                        self._save(self._folder_of(label.address), data, cause)
                        for each in parts.pop(label.digest):
                            os.unlink(each)


def via_of(entry: dict[str, Any]) -> list[str]:
    """The machines that have passed this entry on, because its recipient had moved."""
    via = entry.get(VIA)
    return [each for each in via if is_our_name(each)] if isinstance(via, list) else []
