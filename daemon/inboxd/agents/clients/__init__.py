"""The coding agents that `inboxd launch` runs, a module each."""

from inboxd.agents.clients.base import Client
from inboxd.agents.clients.claude import Claude
from inboxd.agents.clients.codex import Codex
from inboxd.agents.clients.gemini import Gemini
from inboxd.agents.clients.opencode import OpenCode
from inboxd.agents.clients.qwen import Qwen

CLIENTS: dict[str, type[Client]] = {
    "claude": Claude,
    "codex": Codex,
    "gemini": Gemini,
    "opencode": OpenCode,
    "qwen": Qwen,
}
