"""Keeping this machine's teams in step with what the others announce."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import inboxd
from inboxd.bridge.announcement import Announcement, Listing, holders, is_name
from inboxd.bridge.memory import KnownTeam, Memory
from inboxd.mailbox import inbox as inbox_file
from inboxd.mailbox import listing, lookup, roster, teams
from inboxd.mailbox.roster import CLAUDE_CODE, Roster
from inboxd.mailbox.settings import Settings
from inboxd.runtime import log
from inboxd.values.address import Inbox, is_glob, literally, name_matches

_MIRROR_MARK = ".inboxd-mirror"
_PATIENCE = 0.2  # for a lock; what is not done is tried again


class Local(NamedTuple):
    """A team as it is on this disk."""

    root: str
    roster: Roster
    members: frozenset[str]  # the roster, and the inboxes that are not on it
    is_mirror: bool


class Guest(NamedTuple):
    name: str  # as its own machine's roster has it, which a file's name may not be
    host: str


@dataclass
class View:
    announcement: Announcement
    guests: dict[Inbox, Guest] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    is_final: bool = True  # nothing was left to try again


class Rosters:
    """For one thread at a time."""

    def __init__(self, settings: Settings, memory: Memory) -> None:
        self._settings, self._memory = settings, memory
        self._last: tuple[object, View] | None = None

    def reconcile(self, me: Announcement, others: Sequence[Announcement]) -> View:
        """`me` has our claims, and no teams yet. Raises FileError if a root cannot be listed."""
        view = View(me)
        local = self._survey(view)
        if self._last and self._last[0] == (me, others, local) and view.is_final:
            return self._last[1]
        for team in self._memory.teams.keys() - local.keys():
            self._note_ending(team, view, by_its_user=True)
        self._make_missing(local, others, view)
        listings = {}
        for team, here in local.items():
            known = self._memory.teams.setdefault(team, KnownTeam(here.root))
            sharing = [each for each in others if each.shares(team)]
            if self._has_removed_mirror(team, here, sharing, view):
                self._note_ending(team, view, by_its_user=False)
                continue
            known.root = here.root
            self._place_members(team, here, sharing, view)
            if here.roster is not _UNREADABLE:
                self._seat(team, here, is_shared=bool(sharing), view=view)
            listings[team] = _listing_of(here, known)
            self._add_guests(team, here, view)
        view.announcement = replace(me, teams=listings)
        self._last = ((me, others, local), view) if view.is_final else None
        return view

    def _survey(self, view: View) -> dict[str, Local]:
        found: dict[str, Local] = {}
        for root, team in listing.all_teams(self._settings.roots):
            if view.announcement.shares(team) and is_name(team) and "@" not in team:
                folder = f"{root}/{team}"
                try:
                    listed = roster.read_settled_roster(folder)
                    files = [each.member for each in listing.listed_inboxes(folder)]
                except inboxd.FileError as error:
                    listed, files = _UNREADABLE, []
                    _failed(view, error)
                on_it = {*listed.members, *map(listed.file_name, listed.members)}
                members = filter(is_name, {*listed.members, *set(files) - on_it})
                # A copy under another name is its user's, and so is a team that an address names.
                is_mirror = (
                    os.path.exists(f"{folder}/{_MIRROR_MARK}")
                    and listed.name in (team, None)
                    and not any(each.team == team for each in view.announcement.claims)
                )
                found.setdefault(team, Local(root, listed, frozenset(members), is_mirror))
        return found

    def _note_ending(self, team: str, view: View, *, by_its_user: bool) -> None:
        """Mail that had not left when the team was deleted is in the journal, and still goes."""
        memory = self._memory
        if view.announcement.shares(team):
            if by_its_user:
                memory.ended = sorted({*memory.ended, team})
            with suppress(inboxd.NotFoundError):
                rows = inboxd.status(f"*@{literally(team)}").inboxes
                if owed := {row.member for row in rows if row.pending}:
                    known = memory.teams[team]
                    for name in owed & known.guests.keys():
                        view.guests[Inbox(known.root, team, name)] = Guest(name, known.guests[name])
                        view.is_final = False
                    if owed & known.guests.keys():
                        return
        del memory.teams[team]

    def _make_missing(
        self, local: dict[str, Local], others: Sequence[Announcement], view: View
    ) -> None:
        me, memory = view.announcement, self._memory
        originals = {
            team: each
            for other in others
            for team, each in other.teams.items()
            if not each.is_mirror and me.shares(team)
        }
        named = {each.team for each in me.claims if not is_glob(each.team) and is_name(each.team)}
        memory.founded = sorted(named & {*memory.founded, *local})
        memory.ended = [team for team in memory.ended if team in originals and team not in local]
        wanted = {*originals} | {
            team for team in named - {*memory.founded} if any(o.shares(team) for o in others)
        }
        for team in sorted(wanted - {*local, *memory.ended}):
            root = self._settings.roots[0]
            model = originals.get(team, Listing((), None, False, False))
            mark = [] if team in named else [_MIRROR_MARK]
            try:
                teams.create_empty(root, team, model.leader, model.is_claudes, mark)
                made = roster.read_roster(f"{root}/{team}")
                local[team] = Local(root, made, frozenset(), is_mirror=bool(mark))
                log.info("team_made", team=team)
            except inboxd.InboxdError as error:
                _failed(view, error)

    def _has_removed_mirror(
        self, team: str, here: Local, sharing: Sequence[Announcement], view: View
    ) -> bool:
        if not here.is_mirror or any(
            team in each.teams and not each.teams[team].is_mirror for each in sharing
        ):
            return False
        view.is_final = False
        try:
            inboxd.delete_team(team, roots=here.root)
        except inboxd.InboxdError:  # it stays until its mail has been read
            return False
        log.info("team_removed", team=team)
        return True

    def _place_members(
        self, team: str, here: Local, sharing: Sequence[Announcement], view: View
    ) -> None:
        """Decide who lives here and who elsewhere."""
        me, known = view.announcement, self._memory.teams[team]
        by_host = {each.host: each for each in sharing}
        # A member that nobody holds just now is still elsewhere, unless its host has given it up.
        absent = {
            name: host
            for name, host in known.guests.items()
            if host not in self._memory.others
            or (host in by_host and by_host[host].covers(name, team))
        }
        taken = {*holders(team, sharing), *absent} - {*known.mine}
        globs = [m for m, t in me.claims if is_glob(m) and name_matches(team, t)]
        present = known.mine if here.roster is _UNREADABLE else here.members
        matched = [n for n in present if n not in taken and any(name_matches(n, g) for g in globs)]
        mine = replace(me, teams={team: Listing(tuple(matched), None, False, False)})
        held = absent | holders(team, [*sharing, mine])
        known.former = sorted({*known.former, *known.mine})
        known.mine = sorted(name for name, host in held.items() if host == me.host)
        known.guests = {name: host for name, host in held.items() if host != me.host}
        for name in me.named_in(team).keys() & known.guests.keys():
            view.problems.append(f"{known.guests[name]} has taken {name}@{team} from this machine")
        for name in here.roster.run_by_claude & known.guests.keys():
            host = known.guests.pop(name)
            view.problems.append(f"{host} claims {name}@{team}, which Claude Code runs here")

    def _seat(self, team: str, here: Local, *, is_shared: bool, view: View) -> None:
        """Put newcomers on the roster, and take off those of them that have gone."""
        known = self._memory.teams[team]
        wanted = [*known.guests, *known.mine] if is_shared else [*known.guests]
        # One that has left keeps its inbox, so with neither, the team has been made anew.
        known.seated = [name for name in known.seated if name in here.members]
        known.added = [name for name in known.added if name in here.members]
        for name in {*wanted} ^ {*known.seated}:
            inbox = Inbox(here.root, team, name)
            try:
                if name in wanted:
                    if not here.roster.lists(name):
                        inbox_file.create(inbox, self._settings.limits, _PATIENCE)
                        if name in known.guests or name not in here.members:
                            roster.add_member(inbox, _PATIENCE)
                            known.added.append(name)
                    known.seated.append(name)
                else:
                    if name in known.added and name not in (*known.mine, here.roster.leader):
                        roster.remove_member(inbox.team_folder, name)
                    known.seated.remove(name)
                    known.added = [each for each in known.added if each != name]
            except inboxd.InboxdError as error:
                _failed(view, error)

    def _add_guests(self, team: str, here: Local, view: View) -> None:
        known = self._memory.teams[team]

        def inbox_of(name: str) -> Inbox:
            with suppress(inboxd.InboxdError):
                return lookup.find_member(here.root, team, name)
            return Inbox(here.root, team, name)

        # Two names can share a file: on a disk that ignores case, and in agent-cli's spelling.
        owners = {inbox_of(name): name for name in known.mine} if known.guests else {}
        for name, host in sorted(known.guests.items()):
            if (first := owners.setdefault(inbox := inbox_of(name), name)) == name:
                view.guests[inbox] = Guest(name, host)
            else:
                view.problems.append(f"{name}@{team} on {host} would share an inbox with {first}")


_UNREADABLE = Roster()


def _failed(view: View, error: Exception) -> None:
    view.problems.append(str(error))
    view.is_final = False


def _listing_of(here: Local, known: KnownTeam) -> Listing:
    leader = here.roster.leader if is_name(here.roster.leader) else None
    return Listing(tuple(known.mine), leader, here.roster.layout == CLAUDE_CODE, here.is_mirror)


def hosts_by_team(guests: Mapping[Inbox, Guest]) -> dict[str, dict[str, str]]:
    found: dict[str, dict[str, str]] = {}
    for inbox, guest in guests.items():
        found.setdefault(inbox.team_folder, {})[inbox.member] = guest.host
    return found
