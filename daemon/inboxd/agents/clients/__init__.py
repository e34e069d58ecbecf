"""The coding agents: a module for each, with all that we know of it, and the list of them."""

import os
from collections.abc import Sequence

from inboxd.agents.clients.base import Client, Program
from inboxd.agents.clients.claude import Claude
from inboxd.agents.clients.codex import Codex
from inboxd.agents.clients.gemini import Gemini
from inboxd.agents.clients.opencode import OpenCode
from inboxd.agents.clients.qwen import Qwen

CLIENTS: dict[str, type[Client]] = {
    each.name: each for each in (Claude, Codex, Gemini, OpenCode, Qwen)
}


def program_of(argv: Sequence[str]) -> Program:
    """A known agent that is given as its command, such as `opencode acp`, must ask as well."""
    name = os.path.basename(argv[0])
    for known in (each.acp for each in CLIENTS.values()):
        if list(argv) == [known.name]:
            return known
        if [name, *argv[1:2]] == known.argv and name == known.name:
            return known._replace(argv=argv)
    return Program(name, argv)


def program_calling_itself(name: str) -> Program:
    """By the name that a running agent gives, whatever its command was."""
    return next((each.acp for each in CLIENTS.values() if each.name in name), Program(name, ()))
