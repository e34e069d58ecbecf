"""How each member is: what its program says of it, and why mail cannot reach it."""

import os
from dataclasses import replace

from inboxd.journal import bulletins, locks, seat_notes
from inboxd.journal.bulletins import Bulletin, MemberState
from inboxd.journal.reports.status import Overview
from inboxd.mailbox import remotes
from inboxd.mailbox.remotes import Remote
from inboxd.mailbox.settings import Settings
from inboxd.values.address import Address, Inbox
from inboxd.values.subscription import Action

# Each reason for being blocked: what it means, and what a person can do.
REASONS = {
    "dialog": (
        "it waits for a person's answer",
        "Answer it in the agent's own window, or by its request if it has one.",
    ),
    "limit": (
        "its model's API refuses it",
        "It is tried again by itself. If that does not pass, see to the key or the quota.",
    ),
    "no_hooks": (
        "it runs none of inboxd's hooks, or refuses to be woken",
        "Mend that in its own window. If the cause is unclear, give it a prompt, and see whether a"
        " flag or a setting turns hooks off.",
    ),
    "loop": ("it is being slowed, as part of a loop", "End the loop, or: inboxd retry --all"),
    "away": (
        "its machine has not been heard from",
        "Check that the server runs, and the bridge on each machine.",
    ),
}


def member_states(settings: Settings, overview: Overview) -> dict[Inbox, MemberState]:
    """One that has a `reason` is blocked, and its `detail` says how."""
    state_dir = settings.state_dir
    blocked = dict.fromkeys(overview.slowed, ("loop", "")) | _cut_off(state_dir, overview)
    blocked |= _without_a_host(state_dir, overview)
    states = bulletins.described(state_dir, settings.roots)
    for inbox, each in states.items():
        if each.reason == "limit" and _rests(inbox, overview):
            states[inbox] = replace(each, reason=None, detail=None)
        elif each.reason:
            blocked[inbox] = each.reason, each.detail or ""
    for inbox, (reason, detail) in blocked.items():
        known = states.get(inbox, MemberState())
        states[inbox] = replace(known, reason=reason, detail=detail or REASONS[reason][0])
    return states


def bridge_is_running(state_dir: str) -> bool:
    return locks.is_running(state_dir, remotes.FAULT_KIND)


def bridge_has_stopped(state_dir: str, overview: Overview) -> bool:
    """One that has been given up with `drop`, or that knows no other machine, does not count."""
    stored = overview.subscriptions.values()
    is_wanted = any(each.name == remotes.SUBSCRIPTION and each.active for each in stored)
    return is_wanted and not bridge_is_running(state_dir) and bool(remotes.read(state_dir).members)


def _cut_off(state_dir: str, overview: Overview) -> dict[Inbox, tuple[str, str]]:
    if not bridge_has_stopped(state_dir, overview):
        return {}
    return {
        Inbox(*os.path.split(folder), member): ("away", _out_of_reach(remote))
        for folder, team in remotes.read(state_dir).members.items()
        if os.path.isdir(folder)
        for member, remote in team.items()
    }


def _out_of_reach(remote: Remote) -> str:
    return f"it lives on the machine {remote.host}, and the bridge is not running"


def _without_a_host(state_dir: str, overview: Overview) -> dict[Inbox, tuple[str, str]]:
    owed, found = {each.inbox for each in overview.counts if each.pending}, {}
    for note in seat_notes.without_a_host(state_dir):
        inbox = Inbox(note.root, *reversed(Address.parse(note.member)))
        runs = f"{note.title} runs, as process {note.agent_pid}, but"
        if not note.host_pid:
            found[inbox] = "no_hooks", (
                f"{runs} has run none of inboxd's hooks or has not started its MCP server; see"
                " whether a dialog is open, or a flag or a setting turns those off"
            )  # fmt: skip
        elif inbox in owed:  # an agent that is closing ends its server first, and is no fault
            found[inbox] = "no_hooks", (
                f"{runs} inboxd's MCP server in it has ended; reconnect that, as with /mcp, or"
                " restart the agent"
            )  # fmt: skip
    return found


def _rests(inbox: Inbox, overview: Overview) -> bool:
    """Whether it is a member with no terminal, and is owed no mail.

    Its hook is not told when mail that the API refused is dropped or read, and so reports the
    refusal until its next turn.
    """
    running = (overview.subscriptions[id_] for id_ in overview.running)
    hooks = {each.id for each in running if each.action == Action.AGENT and each.covers(inbox)}
    owed = (c.pending for c in overview.counts if c.inbox == inbox and c.subscription in hooks)
    return bool(hooks) and not any(owed)


def why_no_answer(asked: Inbox, asker: Inbox, state_dir: str) -> str | None:
    """What keeps the answer of a member on another machine from reaching `asker`'s inbox here."""
    known = remotes.read(state_dir)
    if not (far := known.of(asked)):
        return None
    if home := known.of(asker):
        return f"{asker} lives on the machine {home.host}, so the answer goes there"
    if not bridge_is_running(state_dir):
        return _out_of_reach(far)
    ours = (each for each in bulletins.read_all(state_dir) if each.reporter == remotes.FAULT_KIND)
    return next((report_of(each) for each in ours if each.faults), None)


def report_of(bulletin: Bulletin) -> str:
    causes = dict.fromkeys(each.cause for each in bulletin.faults)
    return f"the {bulletin.reporter} reports: {'; '.join(causes)}"
