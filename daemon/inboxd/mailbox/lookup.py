"""From names and addresses to the folders and files that they mean."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from inboxd.mailbox import speakers
from inboxd.mailbox.aliases import Aliases
from inboxd.mailbox.listing import all_teams, inboxes_in, is_team, refuse_foreign_layout
from inboxd.mailbox.readers import overlooked_teams, refuse_to_steal
from inboxd.mailbox.roster import FILE_NAMES, Roster, read_roster, read_settled_roster
from inboxd.mailbox.spelling import ignores_case, on_disk, same_but_for_spelling
from inboxd.values.address import (
    NOBODY,
    Address,
    Inbox,
    agent_cli_file_name,
    inbox_at,
    is_file_name,
    is_glob,
    is_our_name,
    name_matches,
    require_file_name,
)
from inboxd.values.errors import (
    FileError,
    NotFoundError,
    RefusedError,
    TeamNotFoundError,
    did_you_mean,
)

if TYPE_CHECKING:  # not imported at run time, so that `send` starts faster
    from inboxd.values.subscription import Subscription


def _folder_of(root: str, team: str) -> str | None:
    if is_team(f"{root}/{team}"):
        return on_disk(root, team)
    folder = agent_cli_file_name(team)
    with suppress(FileError):
        if folder != team and read_roster(f"{root}/{folder}").name == team:
            return folder
    return None


def find_teams(roots: Sequence[str], team: str) -> list[tuple[str, str]]:
    """The root and folder name of each team that `team` names or, as a glob, matches."""
    require_file_name(team)
    found = [(root, folder) for root in roots if (folder := _folder_of(root, team))]
    if not found and is_glob(team):
        found = [(root, name) for root, name in all_teams(roots) if name_matches(name, team)]
    if not found:
        hint = did_you_mean(team, (name for _, name in all_teams(roots)))
        if overlooked := overlooked_teams(roots):
            hint = f"; {overlooked}"
        raise TeamNotFoundError(f"no team {team!r} in {' or '.join(roots)}{hint}")
    return found


def require_one_root(teams: Sequence[tuple[str, str]]) -> None:
    roots: dict[str, str] = {}
    for root, team in teams:
        first = roots.setdefault(team, root)
        if (
            first != root
            and len({os.path.realpath(f"{each}/{team}") for each in (first, root)}) > 1
        ):
            raise RefusedError(
                f"team {team!r} is in both {roots[team]} and {root}: choose one with --root"
            )


def find_team(roots: Sequence[str], team: str) -> tuple[str, str]:
    teams = find_teams(roots, team)
    require_one_root(teams)
    if is_glob(team) and not _folder_of(teams[0][0], team):
        raise TeamNotFoundError(f"no team {team!r}: name one team, not a glob")
    return teams[0]


def find_team_near(roots: Sequence[str], near: str, team: str) -> tuple[str, str] | None:
    """A sender's team by its plain name: in the root `near`, or else in the one that has it."""
    if folder := _folder_of(near, team):
        return near, folder
    require_one_root(found := [(root, f) for root in roots if (f := _folder_of(root, team))])
    return found[0] if found else None


def return_inbox_of(roots: Sequence[str], name: str, team: str | None, recipient: Inbox) -> Inbox:
    """Where the answer goes when the sender `name` writes to `recipient`.

    That is in its own team, if it names one that exists. But Claude Code knows nothing of other
    teams, so to its members a sender that is also on their roster writes from there.
    """
    beside = recipient._replace(member=name)
    if team in (None, recipient.team) or not (
        home := find_team_near(roots, beside.root, team or "")
    ):
        return beside
    if os.path.samefile("/".join(home), recipient.team_folder):
        return beside
    with suppress(FileError):
        roster = read_roster(recipient.team_folder)
        if recipient.member in roster.run_by_claude and name in roster.outsiders:
            return beside
    return Inbox(*home, name)


def spelt_as_known(inbox: Inbox, roster: Roster | None = None) -> Inbox:
    """On a disk that ignores case, the inbox under the name that its file or the roster has."""
    folder, name = os.path.split(inbox.path)
    if os.path.lexists(inbox.path):
        return inbox_at(f"{folder}/{on_disk(folder, name)}") or inbox
    roster = roster or read_roster(inbox.team_folder)
    if roster.layout and inbox.member not in roster.members:
        listed = same_but_for_spelling(inbox.member, roster.members)
        if listed and ignores_case(f"{inbox.team_folder}/{FILE_NAMES[roster.layout]}"):
            return inbox._replace(member=listed)
    return inbox


def find_member(root: str, team: str, member: str) -> Inbox:
    """The inbox of a member who has a file or a place on the roster."""
    inbox = Inbox(root, team, require_file_name(member))
    has_file = os.path.lexists(inbox.path)
    if not has_file or os.path.isdir(os.path.splitext(inbox.path)[0]):
        refuse_foreign_layout(inbox.team_folder)
    if has_file:
        return spelt_as_known(inbox)
    roster = read_settled_roster(inbox.team_folder)
    if (listed := spelt_as_known(inbox, roster).member) in roster.members:
        return Inbox(root, team, roster.file_name(listed))
    known = {*roster.members, *(inbox.member for inbox in inboxes_in(root, team))}
    hint = did_you_mean(member, known) or f"; `inboxd team show {team}` lists them"
    raise NotFoundError(f"no member {member!r} in team {team!r}{hint}")


def find_recipients(
    roots: Sequence[str], address: Address, sender: str, senders_team: str | None
) -> list[Inbox]:
    """One member's inbox or, for a glob, that of every matching member but the sender."""
    teams = find_teams(roots, address.team)
    require_one_root(teams)
    named = not address.is_glob or os.path.lexists(Inbox(*teams[0], address.member).path)
    aliases = Aliases(roots)
    if named and len({team for _, team in teams}) == 1:
        return [aliases.name_of(find_member(*teams[0], address.member))]
    recipients = [
        aliases.name_of(find_member(root, team, member))
        for root, team in teams
        for member in read_settled_roster(f"{root}/{team}").members
        or [inbox.member for inbox in inboxes_in(root, team)]
        if name_matches(member, address.member) and is_file_name(member)
        if (inbox := Inbox(root, team, member))
        != return_inbox_of(roots, sender, senders_team, inbox)
    ]
    if not recipients:
        raise NotFoundError(f"{address} matches no member but the sender")
    return list(dict.fromkeys(recipients))


def require_exists(roots: Sequence[str], address: Address) -> None:
    """Refuse an address that names a team or a member who is not there."""
    if is_glob(address.team):
        return
    teams = find_teams(roots, address.team)
    if not is_glob(address.member):
        for root, team in teams[1:]:
            with suppress(NotFoundError):
                find_member(root, team, address.member)
                return
        find_member(*teams[0], address.member)


def awaited(roots: Sequence[str], subscription: "Subscription") -> str | None:
    """A team or member that it names and that is not there: not made yet, or a typo."""
    try:
        for member, team in (each for each in subscription.inboxes if each != NOBODY):
            require_exists(roots, Address("*" if subscription.join else member, team))
    except TeamNotFoundError as error:
        return str(error)
    except NotFoundError as error:
        return f"{error} (`inboxd team join {member}@{team}` would add it)"
    except FileError:
        pass  # the engine reports it
    return None


def as_on_disk(roots: Sequence[str], address: Address) -> Address | None:
    """The address with the names that the files have, or None if that cannot be told yet.

    The disk may ignore case, and agent-cli's files have underscores for its roster's raw names.
    """
    if is_glob(address.member) and is_glob(address.team):
        return address
    with suppress(FileError):
        if is_glob(address.team):
            return _in_any_team(roots, address)
        for root in roots:
            if team := _folder_of(root, address.team):
                inbox = Inbox(root, team, address.member)
                if not is_glob(address.member):
                    inbox = spelt_as_known(inbox)
                    if not is_our_name(inbox.member) and not os.path.lexists(inbox.path):
                        roster = read_roster(inbox.team_folder)
                        if inbox.member in roster.members:
                            return Address(roster.file_name(inbox.member), team)
                return Address(inbox.member, team)
    return None


def _in_any_team(roots: Sequence[str], address: Address) -> Address | None:
    """One spelling must do for all the teams, so it is the first team's that has the member."""
    for root, team in all_teams(filter(ignores_case, roots)):
        inbox = Inbox(root, team, address.member)
        if name_matches(team, address.team) and os.path.lexists(inbox.path):
            return Address(spelt_as_known(inbox).member, address.team)
    return None


def deed_of(subscription: "Subscription") -> speakers.Deed | None:
    """What it does in the name of the members whose mail it gets. None if it only looks."""
    if subscription.mark_read:
        return speakers.Deed.CONSUME
    return speakers.Deed.ANSWER if subscription.reply else None


def require_may_run(roots: Sequence[str], subscription: "Subscription") -> None:
    """Call this before it starts. Inside an agent it may act for no person and no other agent."""
    from inboxd.values.subscription import Action  # `send` is spared it

    action, deed = subscription.action, deed_of(subscription)
    for address in subscription.inboxes:
        for inbox in speakers.marked_inboxes(roots, address) if action == Action.AGENT else ():
            (speakers.adopt if address.is_glob else speakers.adopt_for_an_agent)(inbox)
        if deed:
            speakers.require_for_each(deed, roots, address)
        if not address.is_glob and (action == Action.TMUX or (action == Action.COMMAND and deed)):
            for inbox in speakers.marked_inboxes(roots, address):
                speakers.give_to_a_hook(inbox)


def checked_subscription(roots: tuple[str, ...], subscription: "Subscription") -> "Subscription":
    """The subscription with the names that the files have. Refused if it would steal mail."""
    addresses = tuple(as_on_disk(roots, each) or each for each in subscription.inboxes)
    subscription = replace(subscription, inboxes=addresses)
    for address in subscription.inboxes:
        for root in () if address.is_glob else roots:
            with suppress(FileError):  # its consumer waits until the roster can be read
                inbox = Inbox(root, address.team, address.member)
                refuse_to_steal(subscription.selection(roots), inbox)
    return subscription
