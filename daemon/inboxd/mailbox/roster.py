"""A team's roster in either layout: reading it, joining it and leaving it."""

import json
import os
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from inboxd.mailbox import files
from inboxd.mailbox.lock import PATIENCE, locked
from inboxd.mailbox.stillness import SETTLED_BY
from inboxd.runtime import disk
from inboxd.values.address import Inbox, agent_cli_file_name
from inboxd.values.errors import RefusedError
from inboxd.values.jsontext import affordable, encode_json
from inboxd.values.protocol import Dialect

CLAUDE_CODE, AGENT_CLI = "claude-code", "agent-cli"
FILE_NAMES = {CLAUDE_CODE: "config.json", AGENT_CLI: "team.json"}
_MAX_BYTES = 16 << 20
_OUTSIDER = "external"


@dataclass(frozen=True)
class Roster:
    layout: str | None = None  # None if the team has no roster
    name: str | None = None
    leader: str | None = None
    members: tuple[str, ...] = ()
    run_by_claude: frozenset[str] = frozenset()
    lead_process: tuple[object, object] | None = None  # only a recent Claude Code writes it
    is_qwens: bool = False
    outsiders: frozenset[str] = frozenset()  # those that we put on a roster of Claude Code's

    @property
    def dialect(self) -> Dialect:
        if self.layout != CLAUDE_CODE:
            return Dialect.AGENT_CLI
        return Dialect.QWEN_CODE if self.is_qwens else Dialect.CLAUDE_CODE

    def file_name(self, member: str) -> str:
        return agent_cli_file_name(member) if self.layout == AGENT_CLI else member

    def lists(self, file_name: str) -> bool:
        return file_name in self._names

    @cached_property
    def _names(self) -> frozenset[str]:
        return frozenset((*self.members, *map(self.file_name, self.members)))


def _find(team_folder: str) -> tuple[str, str] | None:
    for layout, name in FILE_NAMES.items():
        if os.path.isfile(path := f"{team_folder}/{name}"):
            return layout, path
    return None


def _decode(raw: bytes) -> dict[str, Any]:
    try:
        value = json.loads(affordable(raw))
    except RecursionError:
        raise ValueError("it nests too deep") from None
    if not isinstance(value, dict) or not isinstance(value.get("members", []), list):
        raise ValueError('it is not an object with a list of "members"')
    return value


def _name_of(member: object) -> str | None:
    name = member.get("name") if isinstance(member, dict) else member
    return name if isinstance(name, str) else None


@lru_cache(maxsize=256)
def _parse(layout: str, raw: bytes) -> Roster:
    value = _decode(raw)
    leader, names, run_by_claude = _name_of(value.get("leader")), [], set()
    lead_id, outsiders = value.get("leadAgentId"), set()
    if layout == CLAUDE_CODE and isinstance(lead_id, str):
        leader = lead_id.rpartition("@")[0] or lead_id
    for member in value.get("members", []):
        if name := _name_of(member):
            names.append(name)
            if layout == CLAUDE_CODE and isinstance(member, dict):
                if lead_id and member.get("agentId") == lead_id:
                    leader = name
                if member.get("backendType"):
                    run_by_claude.add(name)
                if member.get("agentType") == _OUTSIDER:
                    outsiders.add(name)
    if layout == CLAUDE_CODE and lead_id and leader:  # older leads have no backendType
        run_by_claude.add(leader)
        if leader not in names:  # Qwen Code names its leader nowhere else
            names.insert(0, leader)
    lead = value.get("leadProcess") if layout == CLAUDE_CODE else None
    return Roster(
        layout, _name_of(value), leader, tuple(names), frozenset(run_by_claude),
        (lead.get("pid"), lead.get("pidSpace")) if isinstance(lead, dict) else None,
        "leadPid" in value, frozenset(outsiders - run_by_claude),
    )  # fmt: skip


def _load(layout: str, path: str) -> tuple[Roster, bytes, os.stat_result] | None:
    if not (found := files.read_file(path, _MAX_BYTES)):
        return None
    try:
        return _parse(layout, found[0]), *found
    except ValueError as error:
        raise files.unparsable(path, found[1], f"not a valid roster: {error}") from None


def read_roster(team_folder: str) -> Roster:
    found = _find(team_folder)
    loaded = found and _load(*found)
    return loaded[0] if loaded else Roster()


def read_settled_roster(team_folder: str) -> Roster:
    return files.when_settled(lambda: read_roster(team_folder))


def is_run_by_claude(inbox: Inbox) -> bool:
    """Whether Claude Code reads this inbox itself. Raises FileError if that cannot be told."""
    path = f"{inbox.team_folder}/{FILE_NAMES[CLAUDE_CODE]}"
    loaded = os.access(path, os.F_OK) and _load(CLAUDE_CODE, path)
    return inbox.member in loaded[0].run_by_claude if loaded else False


def _edit(
    team_folder: str, change: Callable[[Roster, list[Any]], list[Any]], patience: float
) -> bool:
    if not (found := _find(team_folder)):
        return False
    layout, path = found

    def attempt() -> bool:
        with disk.naming(path, "write"), locked(path, patience) as lock:
            if not (loaded := _load(layout, path)):
                return False
            roster, raw, status = loaded
            value = _decode(raw)
            members = change(roster, value.get("members", []))
            if members == value.get("members", []):
                return False
            files.replace_file(lock, encode_json({**value, "members": members}), status)
        files.sync_folder(path)
        return True

    return files.when_settled(attempt, min(patience, SETTLED_BY))


def add_member(inbox: Inbox, patience: float = PATIENCE) -> bool:
    """Returns whether the roster changed."""

    def change(roster: Roster, members: list[Any]) -> list[Any]:
        if inbox.member in roster.run_by_claude:
            raise RefusedError(f"Claude Code runs {inbox}: join under another name")
        if inbox.member in roster.outsiders:  # one that release 0.1 stored has no model
            return [
                {"model": "", **each} if _name_of(each) == inbox.member else each
                for each in members
            ]
        if inbox.member in roster.members:
            return members
        if roster.layout == AGENT_CLI:
            return [*members, inbox.member]
        newcomer: dict[str, Any] = {
            "agentId": f"{inbox.member}@{roster.name or inbox.team}",
            "name": inbox.member,
            "agentType": _OUTSIDER,
            "model": "",  # cc-team and claude-code-teams-mcp cannot load a roster without it
            "joinedAt": int(time.time() * 1000),
            "tmuxPaneId": "",
            "cwd": os.getcwd(),
            "subscriptions": [],
        }
        return [*members, newcomer]

    has_changed = _edit(inbox.team_folder, change, patience)
    with suppress(OSError):
        os.unlink(_farewell(inbox.team_folder, inbox.member))
    return has_changed


def remove_member(team_folder: str, name: str, *, leaves_inbox: bool = True) -> bool:
    """Returns whether the roster changed."""

    def change(roster: Roster, members: list[Any]) -> list[Any]:
        if name == roster.leader:
            raise RefusedError(f"{name!r} leads the team and cannot leave it")
        if name in roster.run_by_claude:
            raise RefusedError(f"Claude Code runs {name!r}: shut it down from there")
        return [member for member in members if _name_of(member) != name]

    has_changed = _edit(team_folder, change, PATIENCE)
    if has_changed and leaves_inbox:
        with suppress(OSError):  # it has left all the same
            os.close(os.open(_farewell(team_folder, name), os.O_WRONLY | os.O_CREAT, 0o666))
    return has_changed


def _farewell(team_folder: str, name: str) -> str:
    return f"{team_folder}/.inboxd-left-{zlib.crc32(os.fsencode(agent_cli_file_name(name))):08x}"


def was_removed(inbox: Inbox) -> bool:
    """Whether we took it off the roster. One that was never listed may still read its mail."""
    return os.path.exists(_farewell(inbox.team_folder, inbox.member))
