"""Who may speak as whom: inside a coding agent, nothing acts for a person or for another agent.

An agent can change its variables and its folder, so what decides this is kept beside the mail:

    ROOT/TEAM/.inboxd-person-NAME   that member is a person
    ROOT/TEAM/.inboxd-agent-NAME    that member is a coding agent; it names the process that runs it
    ROOT/.inboxd-runs-PID-SESSION   whatever descends from this process is inside a member

Every send asks here, so this imports nothing slow.
"""

import json
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import Enum
from itertools import starmap
from typing import NamedTuple

from inboxd.mailbox import listing
from inboxd.mailbox.roster import is_run_by_claude, read_roster
from inboxd.mailbox.settings import absolute, default_roots, roots_in_environment
from inboxd.runtime import disk, processes
from inboxd.values.address import Address, Inbox, is_glob, name_matches
from inboxd.values.errors import FileError, RefusedError

SESSION_VARIABLE = "INBOXD_SESSION"  # we give this to the agents and services that we start
# Coding agents set these in their shells. CLAUDECODE is left out, since Claude Code's editor
# extensions also set that in the person's own terminal.
SHELL_VARIABLES = (
    SESSION_VARIABLE, "CLAUDE_PID", "CLAUDE_CODE_SESSION_ID", "CODEX_THREAD_ID", "GEMINI_CLI",
    "QWEN_CODE_SESSION_ID", "OPENCODE_PID", "OPENCODE_SESSION_ID", "PI_SESSION_ID",
    "COPILOT_AGENT_SESSION_ID", "GROK_SESSION_ID",
)  # fmt: skip
_PERSON, _AGENT, _RUNS = ".inboxd-person-", ".inboxd-agent-", ".inboxd-runs-"

_adopted: set[Inbox] = set()  # the members that this process runs
_is_a_host = False


class NotYoursError(RefusedError):
    """Inside an agent, something was to be done for a person or for another agent."""


class Deed(Enum):
    """What is done in a member's name, and what an agent can do instead."""

    SEND = "send as", "send under your own name, or under a free one such as ci"
    ANSWER = "answer the mail of", "answer only your own mail, and leave this to them"
    CONSUME = "take the mail of", "look with --peek, or take only your own"
    UNSEND = "unsend the mail of", "unsend only what you sent, or ask them to"
    CLOSE = "close a task of", "close only what you handed out, and answer what you were given"
    REMOVE = "remove", "ask your user to"
    BECOME = "take the name", "choose another name"
    EMPOWER = "give a person's place to", "ask your user to choose the person and the approver"


class Ancestor(NamedTuple):
    """A process whose descendants are inside a member."""

    inbox: Inbox
    pid: int
    birth: str | None
    session: str  # the value of one of SHELL_VARIABLES in that agent's shell
    receipt: str  # makes what its shell sends follow from its mail
    is_shared: bool = False  # the process also runs other conversations, as Codex's daemon does

    @property
    def _path(self) -> str:
        return f"{self.inbox.root}/{_RUNS}{self.pid}-{_key_of(self.session)}"

    def save(self) -> None:
        """Cheap to repeat."""
        _write(self._path, json.dumps([*self.inbox[1:], *self[1:]]))

    def remove(self) -> None:
        disk.remove(self._path)


class Enclosure(NamedTuple):
    """The agent that this process is inside."""

    evidence: str
    ancestor: Ancestor | None = None  # None if it is no member, or we cannot tell which

    def __str__(self) -> str:
        return f"this runs inside a coding agent ({self.evidence})"


def _key_of(session: str) -> str:
    return f"{zlib.crc32(os.fsencode(session)):08x}"


def _read(path: str) -> str | None:
    with suppress(OSError), open(path, "rb") as file:
        return os.fsdecode(file.read())
    return None


def _write(path: str, text: str) -> None:
    """A full disk or a deleted team stops no agent, and the caller's next write mends it."""
    if _read(path) != text:
        with suppress(FileError):
            disk.save(path, os.fsencode(text), mode=0o666, is_synced=False)


def _named(folder: str, *prefixes: str) -> list[str]:
    with suppress(OSError):
        return sorted(name for name in os.listdir(folder) if name.startswith(prefixes))
    return []


def _plain(name: str) -> str:
    """A model would take `Ada` or `ada@shop` for `ada`, so they count as that name."""
    return name.partition("@")[0].strip().casefold()


def _mark(kind: str, inbox: Inbox) -> str:
    return f"{inbox.team_folder}/{kind}{_plain(inbox.member)}"


def is_person(inbox: Inbox) -> bool:
    return os.path.exists(_mark(_PERSON, inbox))


def is_agent(inbox: Inbox) -> bool:
    return os.path.exists(_mark(_AGENT, inbox))


def people_beside(inbox: Inbox) -> list[str]:
    return [name.removeprefix(_PERSON) for name in _named(inbox.team_folder, _PERSON)]


def mark_person(inbox: Inbox) -> None:
    """A project's person, or an approver. It stays one until it leaves the team."""
    _write(_mark(_PERSON, inbox), "")


def _this_process() -> str:
    return f"{os.getpid()} {processes.birth_of(os.getpid())}"


def mark_agent(inbox: Inbox) -> None:
    """This process runs that agent, or carries its mail. Cheap to repeat."""
    _write(_mark(_AGENT, inbox), _this_process())


def vacate(inbox: Inbox) -> None:
    """This process runs that agent no longer. Its name and its mail stay an agent's."""
    if _read(path := _mark(_AGENT, inbox)) == _this_process():
        _write(path, "")


def is_run_elsewhere(inbox: Inbox) -> bool:
    pid, _, birth = (_read(_mark(_AGENT, inbox)) or "").partition(" ")
    return pid.isdecimal() and int(pid) != os.getpid() and processes.birth_of(int(pid)) == birth


def unmark(inbox: Inbox) -> None:
    for kind in (_PERSON, _AGENT):
        disk.remove(_mark(kind, inbox))


def _load_ancestor(root: str, name: str) -> Ancestor | None:
    with suppress(ValueError, TypeError):
        team, member, *facts = json.loads(_read(f"{root}/{name}") or "")
        return Ancestor(Inbox(root, team, member), *facts)
    return None


def remove_ended_ancestors(root: str) -> None:
    """A process that was killed has left its file behind."""
    for name in _named(root, _RUNS):
        known = _load_ancestor(root, name)
        if not known or processes.birth_of(known.pid) != known.birth:
            disk.remove(f"{root}/{name}")


def enclosure(*roots: str) -> Enclosure | None:
    """The agent that this process is inside, if any. Members are also sought in the usual roots."""
    variables = {name: value for name in SHELL_VARIABLES if (value := os.environ.get(name))}
    sessions = set(variables.values())
    usual = map(absolute, (*roots_in_environment(), *default_roots()))
    files = [
        (root, name) for root in dict.fromkeys((*roots, *usual)) for name in _named(root, _RUNS)
    ]

    def filed_under(*keys: str) -> list[Ancestor]:
        """Each key is a process's id or a session's key. The other agents' files are not read."""
        chosen = (each for each in files if not set(each[1].split("-")).isdisjoint(keys))
        return list(filter(None, starmap(_load_ancestor, chosen)))

    for process in processes.ancestors() if files else ():
        if found := [each for each in filed_under(str(process.pid)) if each.birth == process.birth]:
            ours = next((a for a in found if not a.is_shared or a.session in sessions), None)
            started_by = ours.inbox if ours else "the server of a member"
            return Enclosure(f"{started_by}, process {process.pid}, started it", ours)
    if not variables:
        return None
    # A background job, a sandbox or a tmux server hides the agent's process, so the variables
    # must name it. At a terminal it may be the person who types, and they are not that agent.
    named = {each.inbox[1:]: each for each in filed_under(*sessions, *map(_key_of, sessions))}
    ours = named.popitem()[1] if len(named) == 1 and not os.isatty(0) else None
    return Enclosure(f"{next(iter(variables))} is set", ours)


def become_a_host() -> None:
    """A project's host runs inside its agent, and keeps the whole team's roster.

    It does only what its own tools offer, and those act in no other name than the caller's.
    """
    global _is_a_host
    _is_a_host = True


def _is_own(inbox: Inbox, inside: Enclosure) -> bool:
    if inside.ancestor and inside.ancestor.inbox.member == inbox.member and not is_person(inbox):
        with suppress(OSError):
            return os.path.samefile(inside.ancestor.inbox.team_folder, inbox.team_folder)
    return False


def _is_claudes(inbox: Inbox) -> bool:
    with suppress(FileError):
        return is_run_by_claude(inbox)
    return False


def _may_be_in_its_session(inbox: Inbox, inside: Enclosure) -> bool:
    """Claude Code does not say which of its own teammates runs a command."""
    if not inside.ancestor:
        return True
    with suppress(FileError):
        lead, _ = read_roster(inbox.team_folder).lead_process or (None, None)
        return any(each.pid == lead for each in processes.ancestors())
    return False


def _restricting(inbox: Inbox) -> Enclosure | None:
    """The agent that we are inside, unless this process may act for `inbox` in any case."""
    if _is_a_host or (inbox in _adopted and not is_person(inbox)):
        return None
    inside = enclosure(inbox.root)
    return inside if inside and not _is_own(inbox, inside) else None


def _refusal(inside: Enclosure, deed: Deed, inbox: Inbox) -> NotYoursError:
    verb, instead = deed.value
    who = "a person" if is_person(inbox) else "another agent"
    you = f"you are {inside.ancestor.inbox}: " if inside.ancestor else ""
    return NotYoursError(
        f"{inside}, so it may not {verb} {inbox}, who is {who}; {you}{instead}. If you are a"
        " person, use a terminal that is in no agent, and in no tmux that an agent started"
    )


def require(deed: Deed, inbox: Inbox) -> None:
    """Raises NotYoursError inside an agent, if `inbox` is a person's or another agent's."""
    is_marked = is_person(inbox) or is_agent(inbox)
    inside = (is_marked or _is_claudes(inbox)) and _restricting(inbox)
    if inside and (is_marked or not _may_be_in_its_session(inbox, inside)):
        raise _refusal(inside, deed, inbox)


def require_may_send(sender: Inbox, recipient: Inbox) -> None:
    """A name from another team could pass for its namesake in the recipient's, so both count."""
    require(Deed.SEND, sender)
    if sender[:2] != recipient[:2] and _restricting(sender):
        require(Deed.SEND, recipient._replace(member=sender.member))


def require_may_unsend(sender: Inbox, recipient: Inbox) -> None:
    """An agent may take back what it sent to anybody, but not what others sent to a person."""
    require(Deed.UNSEND, sender)
    if _restricting(sender):
        require(Deed.UNSEND, recipient)


def require_may_close(sender: Inbox, recipient: Inbox) -> None:
    """Unlike unsending, this is not open to the agent that was given the task."""
    require(Deed.CLOSE, sender)
    if (inside := _restricting(sender)) and (is_agent(recipient) or is_person(recipient)):
        raise NotYoursError(f"{inside}, and the task is {sender}'s: {Deed.CLOSE.value[1]}")


def require_may_approve(approver: Inbox) -> None:
    """An agent that approved could permit what its person has not.

    The person may take over the name of an agent that has been closed.
    """
    if is_person(approver) or not is_agent(approver):
        return
    if inside := enclosure(approver.root):
        raise _refusal(inside, Deed.EMPOWER, approver)
    if is_run_elsewhere(approver):
        raise RefusedError(f"{approver} is a coding agent, and only a person may approve")


def marked_inboxes(roots: Sequence[str], address: Address) -> Iterator[Inbox]:
    """The people and the agents that `address` matches."""
    teams = [(root, address.team) for root in roots]
    with suppress(FileError):
        teams = listing.all_teams(roots) if is_glob(address.team) else teams
    for root, team in (each for each in teams if name_matches(each[1], address.team)):
        if not is_glob(address.member):
            yield Inbox(root, team, address.member)
            continue
        spelt = {}
        with suppress(FileError):
            spelt = {_plain(each.member): each for each in listing.listed_inboxes(f"{root}/{team}")}
        for name in _named(f"{root}/{team}", _PERSON, _AGENT):
            inbox = spelt.get(plain := name.split("-", 2)[2], Inbox(root, team, plain))
            if name_matches(inbox.member, address.member):
                yield inbox


def require_for_each(deed: Deed, roots: Sequence[str], address: Address) -> None:
    if enclosure(*roots):
        for inbox in marked_inboxes(roots, address):
            require(deed, inbox)


def adopt(inbox: Inbox) -> None:
    """This process is to run that member. An agent may start one whose name nobody else uses."""
    if (is_person(inbox) or is_run_elsewhere(inbox)) and (inside := _restricting(inbox)):
        raise _refusal(inside, Deed.BECOME, inbox)
    _adopted.add(inbox)


def adopt_for_an_agent(inbox: Inbox) -> None:
    """Under a person's name the agent would have all that is that person's, whoever started it."""
    adopt(inbox)
    if is_person(inbox):
        raise RefusedError(f"{inbox} is a person or an approver, so give the agent another name")


def give_to_a_hook(inbox: Inbox) -> None:
    """A hook's command may be a model that answers under the name, and we could not know it."""
    if is_agent(inbox) and not (is_run_elsewhere(inbox) or enclosure(inbox.root)):
        disk.remove(_mark(_AGENT, inbox))
