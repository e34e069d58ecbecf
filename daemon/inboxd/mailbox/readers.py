"""What a team's own program does with mail: whose it reads, and which answers it heeds.

A consumer of ours must not steal the mail of a member that Claude Code runs.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from inboxd.mailbox import files, listing
from inboxd.mailbox.roster import (
    Roster,
    is_run_by_claude,
    read_roster,
    read_settled_roster,
    was_removed,
)
from inboxd.mailbox.settings import CLAUDE_ROOT
from inboxd.mailbox.spelling import real_path
from inboxd.runtime.processes import is_running
from inboxd.values.address import Inbox
from inboxd.values.errors import FileError, RefusedError, nearest
from inboxd.values.event import Event, inbox_of, protocol_fields
from inboxd.values.protocol import WINDOW, is_qwens
from inboxd.values.text import counted, one_line

if TYPE_CHECKING:  # not imported at run time, so that `send` starts faster
    from inboxd.values.subscription import Selection


def why_unread(inbox: Inbox) -> str | None:
    """Why the agent that this inbox belongs to will not read it, where that can be told."""
    try:
        roster = read_roster(inbox.team_folder)
    except FileError:
        return None
    if inbox.member not in roster.run_by_claude:
        return None
    if _has_ended(roster):
        return f"the Claude Code session that ran {inbox} has ended"
    if roster.lead_process and roster.run_by_claude == {inbox.member}:
        return f"Claude Code reads {inbox} only once that lead has started a teammate"
    return None


def why_not_a_member(inbox: Inbox) -> str | None:
    """A member that leaves keeps its inbox, so mail to it is written all the same."""
    with suppress(FileError):
        roster = read_roster(inbox.team_folder)
        if roster.members and not roster.lists(inbox.member):
            return f"{inbox} has left the team or never joined it, so its mail may not be read"
    return None


def why_answer_would_stray(sender: Inbox) -> str | None:
    """Anybody may send, so only a name that looks like a member's, mistyped, is remarked on."""
    with suppress(FileError):
        members = read_roster(sender.team_folder).members
        is_stranger = members and sender.member not in members and not os.path.lexists(sender.path)
        if is_stranger and (meant := nearest(sender.member, members, likeness=0.75)):
            return f"an answer would go to {sender}, who is no member; did you mean {meant!r}?"
    return None


def why_unanswerable(request: Event) -> str | None:
    """Why the program that made a request would not honour our verdict, and where to give it."""
    if is_qwens(request):
        return "Qwen Code takes approvals in its own window, and not from the inbox files"
    if request.type == "sandbox_permission_request":
        return "Claude Code takes the answer to this only from the dialog in the lead's terminal"
    if window := protocol_fields(request).get(WINDOW):
        return f"{request.sender} takes the answer only in {one_line(str(window), 200)}"
    if request.type in ("permission_request", "plan_approval_request"):
        roster = read_settled_roster(inbox_of(request).team_folder)
        # The releases that write `leadProcess` are those that sign their lead's mail.
        sender = request.sender.removesuffix(f"@{request.team}")
        if roster.lead_process and sender in roster.run_by_claude - {roster.leader}:
            return (
                "a Claude Code teammate takes any answer but its lead's signed one for a denial;"
                f" answer in the terminal of {roster.leader}"
            )
    return None


def _has_ended(roster: Roster) -> bool:
    """A process id means nothing in another container, so the namespaces must be the same."""
    if roster.lead_process:
        pid, namespace = roster.lead_process
        with suppress(OSError):
            ours = f"{os.uname().nodename}#{os.readlink('/proc/self/ns/pid')}"
            return namespace == ours and isinstance(pid, int) and not is_running(pid)
    return False


def overlooked_teams(roots: Sequence[str]) -> str | None:
    """Says so if CLAUDE_CONFIG_DIR hides teams that are in Claude Code's usual folder."""
    chosen = os.environ.get("CLAUDE_CONFIG_DIR")
    if not chosen or real_path(os.path.expanduser(f"{chosen}/teams")) not in roots:
        return None
    usual = real_path(os.path.expanduser(CLAUDE_ROOT))
    with suppress(FileError):
        if usual not in roots and (teams := listing.all_teams([usual])):
            return (
                f"{usual} has {counted(len(teams), 'team')}, such as {teams[0][1]!r}, but is not"
                " looked at while CLAUDE_CONFIG_DIR points elsewhere; name it with --root"
            )
    return None


def would_steal(selection: "Selection", inbox: Inbox) -> bool:
    """Raises FileError while the roster cannot be read."""
    return selection.mark_read and not selection.force and is_run_by_claude(inbox)


def is_known_to_steal(selection: "Selection", inbox: Inbox) -> bool:
    """False while the roster cannot be read. The taker asks again before it delivers."""
    try:
        return would_steal(selection, inbox)
    except FileError:
        return False


def refuse_to_steal(selection: "Selection", inbox: Inbox) -> None:
    if files.when_settled(lambda: would_steal(selection, inbox)):
        raise RefusedError(f"{why_it_is_stealing(inbox)}; look with --peek, or use --force")


def why_it_is_stealing(inbox: Inbox) -> str:
    return f"Claude Code runs {inbox} and reads that inbox itself, so this would steal its mail"


def has_gone(inbox: Inbox) -> bool:
    """Whether it was taken off its roster, or its team deleted. False while that is in doubt."""
    with suppress(FileError):
        if not listing.is_team(inbox.team_folder):
            return os.path.isdir(inbox.root)
        roster = read_roster(inbox.team_folder)
        if roster.layout and not roster.lists(inbox.member):
            return was_removed(inbox) or not os.path.lexists(inbox.path)
    return False
