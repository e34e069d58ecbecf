"""The coding agents: a module for each, with all that we know of it, and the list of them."""

import os
import re
from collections.abc import Sequence

from inboxd.agents.clients.base import Client, Program
from inboxd.agents.clients.claude import Claude
from inboxd.agents.clients.codex import Codex
from inboxd.agents.clients.copilot import Copilot
from inboxd.agents.clients.gemini import Gemini
from inboxd.agents.clients.grok import Grok
from inboxd.agents.clients.opencode import OpenCode
from inboxd.agents.clients.pi import Pi
from inboxd.agents.clients.qwen import Qwen
from inboxd.values.errors import nearest

CLIENTS: dict[str, type[Client]] = {
    each.name: each for each in (Claude, Codex, Copilot, Gemini, Grok, OpenCode, Pi, Qwen)
}
PROGRAMS = [each.acp for each in CLIENTS.values() if each.acp]


def program_of(argv: Sequence[str]) -> Program:
    """A known agent that is given as its command, such as `opencode acp`, must ask as well."""
    name = os.path.basename(argv[0])
    for known in PROGRAMS:
        if [each.casefold() for each in argv] == [known.name]:
            return known
        if [name, *argv[1:2]] == known.argv[:2] and name == known.name:
            return known._replace(argv=argv)
    return Program(name, argv)


def name_meant_by(argv: Sequence[str]) -> str | None:
    """For a command that is not there: the known agent, if it is a typo or a title of one."""
    names, first = [each.name for each in PROGRAMS], argv[0].casefold()
    if "/" in first or any(each.startswith("-") for each in argv) or argv[0] in names:
        return None
    return nearest(first, names) or next((n for n in names if n in re.split(r"\W", first)), None)


def program_calling_itself(name: str) -> Program:
    """By the name that a running agent gives, whatever its command was."""
    return next((each for each in PROGRAMS if each.name in name), Program(name, ()))
