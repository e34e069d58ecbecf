"""Keeping this machine's teams in step with what the other machines announce.

Each guest gets an inbox here and a place on the roster, so that `send` takes it for any other
member. Teams that only the others have are made here too.
"""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import inboxd
from inboxd.bridge.announcement import AnnouncedTeam, Announcement, holders, is_name
from inboxd.bridge.memory import KnownTeam, Memory
from inboxd.mailbox import speakers
from inboxd.runtime import log
from inboxd.values.address import Address, Inbox, is_glob, literally, name_matches
from inboxd.values.errors import did_you_mean

MIRROR_MARK = ".inboxd-mirror"
_CLAUDE_CODE, _AGENT_CLI = "claude-code", "agent-cli"
_PATIENCE = 0.2  # seconds to wait for a lock; an edit that fails is tried again at the next look


class LocalTeam(NamedTuple):
    """A team as it is on this disk."""

    roster: inboxd.Membership
    members: frozenset[str]  # all with a place on the roster or an inbox, and a name that can cross
    is_mirror: bool


class Guest(NamedTuple):
    name: str  # as its own machine spells it; its inbox here may be spelt differently
    host: str


@dataclass
class View:
    """The result of reconciling: what to announce, and whose mail goes to which machine."""

    announcement: Announcement
    guests: dict[Inbox, Guest] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    is_final: bool = True  # False if something must be tried again, even though nothing changes


class Reconciler:
    """It changes the `memory` that it is given, so only one thread may use it at a time."""

    def __init__(self, memory: Memory) -> None:
        self._rosters, self._memory = inboxd.Rosters(), memory
        self._last: tuple[object, View] | None = None
        self._visitors: frozenset[Address] = frozenset()

    def reconcile(
        self, me: Announcement, others: Sequence[Announcement], visitors: frozenset[Address]
    ) -> View:
        """Edit the teams to match `others`, and fill in the teams of `me`, our own announcement.

        This runs every second, and only reads the rosters unless something has changed. Raises
        FileError if a root cannot be listed.
        """
        view, self._visitors = View(me), visitors
        local = self._survey(view)
        if self._last and self._last[0] == (me, others, local, visitors) and view.is_final:
            return self._last[1]
        for team in self._memory.teams.keys() - local.keys():
            self._note_ending(team, view, by_its_user=True)
        self._make_missing(local, others, view)
        announced = {}
        for team, here in local.items():
            known = self._memory.teams.setdefault(team, KnownTeam(here.roster.root))
            sharing = [each for each in others if each.shares(team)]
            if self._has_removed_mirror(team, here, sharing, view):
                self._note_ending(team, view, by_its_user=False)
                continue
            known.root = here.roster.root
            self._place_members(team, here, sharing, view)
            if not here.roster.error:
                self._update_roster(team, here, is_shared=bool(sharing), view=view)
                self._see_off(team, here, sharing, view)
            announced[team] = _to_announce(here, known)
            self._add_guests(team, here, view)
        view.announcement = replace(me, teams=announced)
        self._last = ((me, others, local, visitors), view) if view.is_final else None
        return view

    def leave_to_their_holders(self, announced: Sequence[Announcement]) -> None:
        """A glob of ours has matched members while we could not know that others have them.

        Those stay ours only if we have `announced` them, so whoever has a member keeps it.
        """
        for team, known in self._memory.teams.items():
            theirs = holders(team, self._memory.others.values()).keys() - holders(team, announced)
            known.mine = [name for name in known.mine if name not in theirs]
        self._last = None

    def _survey(self, view: View) -> dict[str, LocalTeam]:
        found: dict[str, LocalTeam] = {}
        ours = {each.team for each in view.announcement.addresses}
        for roster in self._rosters.read(*ours):
            if is_name(team := roster.team) and "@" not in team:
                if roster.error:
                    _failed(view, roster.error)
                members = frozenset(filter(is_name, (*roster.members, *roster.unlisted)))
                # A mirror is removed without asking. So the mark does not count in a folder that
                # the user has copied under another name, or in a team that an address names.
                is_mirror = (
                    os.path.exists(f"{roster.root}/{team}/{MIRROR_MARK}")
                    and roster.name in (team, None)
                    and team not in ours
                )
                found.setdefault(team, LocalTeam(roster, members, is_mirror))
        return found

    def _note_ending(self, team: str, view: View, *, by_its_user: bool) -> None:
        """Forget a deleted team, but only once the journal holds no unsent mail for its guests."""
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
        self, local: dict[str, LocalTeam], others: Sequence[Announcement], view: View
    ) -> None:
        me, memory = view.announcement, self._memory
        originals = {
            team: each
            for other in others
            for team, each in other.teams.items()
            if not each.is_mirror and me.shares(team)
        }
        named, yet_to_be_made = me.named_teams, self._note_founded(local, others, me)
        # A deleted team must not come back from a machine that makes its copy only afterwards.
        memory.ended = sorted(({*memory.ended} - {*local}) & {*originals, *yet_to_be_made})
        wanted = {*originals} | {
            team for team in named - {*memory.founded} if any(o.shares(team) for o in others)
        }
        for team in sorted(wanted - {*local, *memory.ended}):
            model = originals.get(team, AnnouncedTeam((), None, False, False))
            marks = [] if team in named else [MIRROR_MARK]
            layout = _CLAUDE_CODE if model.is_claudes else _AGENT_CLI
            try:
                made = self._rosters.create(team, leader=model.leader, layout=layout, marks=marks)
                local[team] = LocalTeam(made, frozenset(), is_mirror=bool(marks))
                log.info("team_made", team=team)
            except inboxd.InboxdError as error:
                _failed(view, error)

    def _note_founded(
        self, local: Mapping[str, LocalTeam], others: Sequence[Announcement], me: Announcement
    ) -> set[str]:
        """Returns the teams that another machine names, and has never been seen to have."""
        memory = self._memory
        named = {f"{team}@{each.host}": team for each in others for team in each.named_teams}
        existing = {*local, *(f"{team}@{each.host}" for each in others for team in each.teams)}
        memory.founded = sorted({*me.named_teams, *named} & {*memory.founded, *existing})
        return {team for key, team in named.items() if key not in memory.founded}

    def _has_removed_mirror(
        self, team: str, here: LocalTeam, sharing: Sequence[Announcement], view: View
    ) -> bool:
        if not here.is_mirror or any(
            team in each.teams and not each.teams[team].is_mirror for each in sharing
        ):
            return False
        if any(each.team == team for each in self._visitors):
            return False
        view.is_final = False
        try:
            inboxd.delete_team(team, roots=here.roster.root)
        except inboxd.InboxdError:  # a mirror stays until its mail has been read
            return False
        log.info("team_removed", team=team)
        return True

    def _place_members(
        self, team: str, here: LocalTeam, sharing: Sequence[Announcement], view: View
    ) -> None:
        """Decide which members live here and which are guests, and note that in the memory."""
        me, known = view.announcement, self._memory.teams[team]
        by_host = {each.host: each for each in sharing}
        # A guest that no announcement lists stays a guest, so that none of our globs takes it.
        # That ends only when its host announces addresses that no longer cover it.
        absent = {
            name: host
            for name, host in known.guests.items()
            if host not in self._memory.others
            or (host in by_host and by_host[host].covers(name, team))
            if name in here.members or not _has_left(by_host.get(host), name, team)
        }
        visitors = {each.member for each in self._visitors if each.team == team}
        taken = {*holders(team, sharing), *absent, *visitors} - {*known.mine}
        globs = [m for m, t in me.addresses if is_glob(m) and name_matches(team, t)]
        present = known.mine if here.roster.error else here.members
        matched = [n for n in present if n not in taken and any(name_matches(n, g) for g in globs)]
        mine = replace(me, teams={team: AnnouncedTeam(tuple(matched), None, False, False)})
        held = absent | holders(team, [*sharing, mine])
        # A new guest whose inbox holds mail may have lived here at a time that we have forgotten.
        new_guests = {name for name, host in held.items() if host != me.host} - {*known.guests}
        used = (name for name in new_guests if _holds_mail(Inbox(here.roster.root, team, name)))
        known.former = sorted({*known.former, *known.mine, *used})
        known.mine = sorted(name for name, host in held.items() if host == me.host)
        known.guests = {name: host for name, host in held.items() if host != me.host}
        for name in sorted(new_guests & here.members):
            if speakers.is_person(Inbox(here.roster.root, team, name)) and name not in known.added:
                cause = (
                    f"{name}@{team} lives on {held[name]}; to have it here, name it on this bridge"
                )
                log.warning("person_elsewhere", cause=cause)
        for name in me.named_in(team).keys() & known.guests.keys():
            view.problems.append(f"{known.guests[name]} has taken {name}@{team} from this machine")
        for name in here.roster.managed & known.guests.keys():
            host = known.guests.pop(name)
            view.problems.append(f"{host} claims {name}@{team}, which Claude Code runs here")

    def _update_roster(self, team: str, here: LocalTeam, *, is_shared: bool, view: View) -> None:
        """Give new members an inbox and a place on the roster, and take off those that left."""
        known = self._memory.teams[team]
        wanted = [*known.guests, *known.mine] if is_shared else [*known.guests]
        # A member that leaves keeps its inbox. If that is gone too, the team was deleted and made
        # again, and the member must be seated again.
        known.seated = [name for name in known.seated if name in here.members]
        known.added = [name for name in known.added if name in here.members]
        for name in {*wanted} ^ {*known.seated}:
            try:
                if name in wanted:
                    if not here.roster.lists(name):
                        if name in known.mine and (
                            hint := did_you_mean(name, here.members - {name})
                        ):
                            log.warning("member_added", cause=f"{name}@{team} is new here{hint}")
                        self._rosters.make_inbox(here.roster, name, timeout=_PATIENCE)
                        if name in known.guests or name not in here.members:
                            self._rosters.add(here.roster, name, timeout=_PATIENCE)
                            known.added.append(name)
                    known.seated.append(name)
                else:
                    if name in known.added and name not in (*known.mine, here.roster.leader):
                        self._rosters.remove(here.roster, name)
                    known.seated.remove(name)
                    known.added = [each for each in known.added if each != name]
            except inboxd.InboxdError as error:
                _failed(view, error)

    def _see_off(
        self, team: str, here: LocalTeam, sharing: Sequence[Announcement], view: View
    ) -> None:
        """Remove each guest that has left on its own machine, once all its mail has gone there."""
        known, by_host = self._memory.teams[team], {each.host: each for each in sharing}
        for name, host in list(known.guests.items()):
            if name in known.added and _has_left(by_host.get(host), name, team):
                view.is_final = False
                with suppress(inboxd.InboxdError):  # it is tried again
                    address = f"{literally(name)}@{literally(team)}"
                    inboxd.compact(address, roots=here.roster.root)
                    is_owed = any(row.pending for row in inboxd.status(address).inboxes)
                    if not is_owed and self._rosters.retire(here.roster, name):
                        del known.guests[name]

    def _add_guests(self, team: str, here: LocalTeam, view: View) -> None:
        known = self._memory.teams[team]

        def inbox_of(name: str) -> Inbox:
            return Inbox(here.roster.root, team, self._rosters.inbox_name(here.roster, name))

        # Two names can share a file: on a disk that ignores case, and in agent-cli's spelling.
        by_inbox = {inbox_of(name): name for name in known.mine} if known.guests else {}
        for name, host in sorted(known.guests.items()):
            if (first := by_inbox.setdefault(inbox := inbox_of(name), name)) == name:
                view.guests[inbox] = Guest(name, host)
            else:
                view.problems.append(f"{name}@{team} on {host} would share an inbox with {first}")


def _has_left(home: Announcement | None, name: str, team: str) -> bool:
    """Whether its machine has the team, and no longer that member, as when a session has closed."""
    return bool(home and team in home.teams and name not in home.teams[team].members)


def _holds_mail(inbox: Inbox) -> bool:
    with suppress(OSError):
        return os.path.getsize(inbox.path) > len("[ ]\r\n")
    return False


def _failed(view: View, error: object) -> None:
    view.problems.append(str(error))
    view.is_final = False


def _to_announce(here: LocalTeam, known: KnownTeam) -> AnnouncedTeam:
    leader = here.roster.leader if is_name(here.roster.leader) else None
    return AnnouncedTeam(
        tuple(known.mine), leader, here.roster.layout == _CLAUDE_CODE, here.is_mirror
    )


def hosts_by_team(guests: Mapping[Inbox, Guest]) -> dict[str, dict[str, str]]:
    found: dict[str, dict[str, str]] = {}
    for inbox, guest in guests.items():
        found.setdefault(inbox.team_folder, {})[inbox.member] = guest.host
    return found
