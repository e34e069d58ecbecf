"""Adding entries that were written elsewhere, as they are and only once."""

import hashlib
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any, Self, Unpack

from inboxd.api import calls
from inboxd.journal import Journal, reports, store
from inboxd.journal.store.scans import Sighting
from inboxd.mailbox import doorbell, inbox as inbox_file, listing, lookup, speakers
from inboxd.mailbox.document import Document
from inboxd.mailbox.settings import Limits, Where, resolve
from inboxd.runtime import disk, log
from inboxd.values.address import Address, Inbox, is_file_name, is_glob
from inboxd.values.entry import NotAMessageError, fingerprint, has_own_id, require_within_limit
from inboxd.values.errors import (
    InboxdError,
    NotFoundError,
    RefusedError,
    TeamNotFoundError,
    UsageError,
)
from inboxd.values.event import FROM_TEAM
from inboxd.values.jsontext import encode_json, is_deeper_than
from inboxd.values.notices import Notices

_PATIENCE = 1.0  # the caller has other inboxes to see to, and can try again
_MOST_REMEMBERED = 1000


class Importer:
    """For a program that carries mail, as the bridge does. One at a time may add to an inbox."""

    @calls.explained()
    def __init__(self, **where: Unpack[Where]) -> None:
        """Use it in a `with`, since the journal stays open between calls."""
        self._settings = resolve(where)
        self._journal = Journal.at(self._settings.state_dir, Notices(log.notice)).within(_PATIENCE)
        self._found: dict[tuple[str, str], Inbox] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._journal.close()

    def check(self, entry: Mapping[str, Any]) -> None:
        """Raises UsageError if `add` would refuse this `entry`."""
        _identity(entry, self._settings.limits)

    def add(self, address: str, entries: Sequence[Mapping[str, Any]]) -> int:
        """Append `entries` to the inbox at `address`, unread, and return how many were new.

        Each needs an id of its own. One that was added in the last 30 days is left out, even if it
        has left the inbox, and whenever a crash came. If the team is gone, only the journal gets
        them, where `log` finds them.
        """
        (member, team), limits = Address.parse(address), self._settings.limits
        place = os.fsencode(f"{team}/{member}/")
        by_key = {
            hashlib.sha256(place + _identity(each, limits)).digest()[:16]: each for each in entries
        }
        self._journal.open()
        try:
            inbox = self._find(member, team)
        except TeamNotFoundError:
            _refuse_globs(member, team)
            return self._keep(Inbox(self._settings.roots[0], team, member), by_key)
        for sender in {_sender_of(each, inbox) for each in entries}:
            speakers.require_may_send(sender, inbox)
        return self._append(inbox, by_key)

    def _find(self, member: str, team: str) -> Inbox:
        """Looking an inbox up is a tenth of the work, so it is done once while its file lasts."""
        if (known := self._found.get((member, team))) and os.path.exists(known.path):
            return known
        inbox = Inbox(*lookup.find_team(self._settings.roots, team), member)
        try:
            inbox = lookup.find_member(*inbox)
        except NotFoundError:
            _refuse_globs(member)
        if len(self._found) >= _MOST_REMEMBERED:
            self._found.clear()
        self._found[member, team] = inbox
        return inbox

    def _append(self, inbox: Inbox, by_key: Mapping[bytes, Mapping[str, Any]]) -> int:
        staging, leftovers = inbox_file.new_staging(inbox, self._settings.state_dir)
        names = [os.path.basename(each) for each in (staging, *leftovers)]
        new = store.begin_import(self._journal, list(by_key), names[0], names[1:])
        with disk.naming(inbox.path, "write"):
            for path in leftovers if new else (*leftovers, staging):
                os.unlink(path)
        if sources := [_source(entry) for key, entry in by_key.items() if key in new]:
            try:
                inbox_file.append(inbox, sources, self._settings, _PATIENCE, staging)
            except InboxdError:
                # A staging file that is left shows that the import failed. It would vanish with a
                # deleted team, so the journal is told now.
                if os.path.exists(staging) or not os.path.isdir(inbox.team_folder):
                    store.begin_import(self._journal, [], "", names[:1])
                raise
        return len(new)

    def _keep(self, inbox: Inbox, by_key: Mapping[bytes, Mapping[str, Any]]) -> int:
        if listing.is_team(inbox.team_folder):  # it has been made this moment
            return self._append(inbox, by_key)
        known, now = reports.imported(self._journal, list(by_key)), time.time()
        # Mail that only the journal gets is noted under its reversed key. So it is kept once,
        # and can still be added to its inbox if the team returns.
        by_key = {key[::-1]: entry for key, entry in by_key.items() if key not in known}
        known = reports.imported(self._journal, list(by_key))
        new = [entry for key, entry in by_key.items() if key not in known]
        if sightings := [Sighting(fingerprint(each), 0, _source(each), now) for each in new]:
            nothing = inbox_file.Contents(Document(b""), None)
            store.record_scan(self._journal, inbox, nothing, self._settings.limits, None, sightings)
            store.begin_import(self._journal, list(by_key), "", ())
            doorbell.ring(self._settings.state_dir)
        return len(new)


def _refuse_globs(*names: str) -> None:
    """For names that no file has. Another program may have given one a name with brackets."""
    for name in filter(is_glob, names):
        raise UsageError(f"{name!r} is a glob: an import goes to one inbox")


def _sender_of(entry: Mapping[str, Any], recipient: Inbox) -> Inbox:
    team = entry.get(FROM_TEAM)
    is_named = isinstance(team, str) and is_file_name(team)
    return Inbox(recipient.root, str(team) if is_named else recipient.team, str(entry.get("from")))


def _source(entry: Mapping[str, Any]) -> bytes:
    return encode_json({key: entry[key] for key in entry if key != "read"} | {"read": False})


def _identity(entry: Mapping[str, Any], limits: Limits) -> bytes:
    try:
        identity = fingerprint(entry)
        require_within_limit(entry, limits.max_text_bytes)
    except (NotAMessageError, RefusedError) as error:
        raise UsageError(f"this entry cannot be imported: {error}") from None
    if not has_own_id(identity):
        raise UsageError("this entry cannot be imported: it has no msg_id")
    if is_deeper_than(entry, limits.max_depth):
        raise UsageError("this entry cannot be imported: it nests deeper than max_depth")
    return identity
