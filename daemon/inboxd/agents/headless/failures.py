"""What an agent's errors mean. The protocol has few codes, so most of this goes by their words."""

import re

import acp

from inboxd.agents.headless.process import LONGEST_START, AgentProcess, CannotStartError
from inboxd.agents.headless.turn import at
from inboxd.values.outcome import Outcome

LOGIN_NEEDED = -32000
_NOT_FOUND = -32002
_AFTER_A_REFUSED_START = 15.0
_STATUS = re.compile(r"(?<![\w./-])(?<!\S:)[45]\d\d\b")
_NO_SUCH_SESSION = re.compile(
    r"session not found|invalid session identifier|no previous sessions found", re.IGNORECASE
)
_OUTAGE = re.compile(
    r"rate.?limit|usage.limit|quota|overloaded|fetch failed|connection error|cannot connect",
    re.IGNORECASE,
)


class CannotLoadError(Exception):
    """The conversation cannot be loaded now, and is not given up yet."""

    def __init__(self, cause: str, after: float) -> None:
        super().__init__(cause)
        self.after = after


def held(cause: str, after: float | None = 1.0) -> Outcome:
    return Outcome("held", cause, after=after, fault=True)


def words_of(error: acp.RequestError) -> str:
    return f"{error.code}: {error} {error.data or ''}"


def is_an_outage(said: str) -> bool:
    """Whether the words plainly name an outage or a limit. Many that mean one do not."""
    if status := _STATUS.search(said):
        return status[0] in ("402", "408", "429") or status[0].startswith("5")
    return bool(_OUTAGE.search(said))


def is_gone(error: Exception) -> bool:
    """Whether the agent says that it has no such conversation."""
    return isinstance(error, acp.RequestError) and (
        error.code == _NOT_FOUND or bool(_NO_SUCH_SESSION.search(words_of(error)))
    )


def is_open_elsewhere(error: Exception) -> bool:
    """Codex lets one program at a time have a conversation."""
    data = error.data if isinstance(error, acp.RequestError) else None
    return bool(at(data, "reason") == "thread_active_writer")


async def outcome_of(error: Exception, agent: AgentProcess) -> Outcome:
    """It stops the agent, whose words may quote mail and so go in the output, not the reason."""
    name, status = agent.program.name, await agent.stop()
    if isinstance(error, CannotLoadError):
        return held(f"{name} cannot load its conversation {error}", error.after)
    if isinstance(error, CannotStartError):
        return held(f"{name} cannot start: {error}", _AFTER_A_REFUSED_START)
    if isinstance(error, acp.RequestError):
        if error.code == LOGIN_NEEDED:
            cause = (
                f"{name} is not logged in; to mend that: {agent.program.login}, or put its API"
                " key in the hook's `env`"
            )
            return held(cause, _AFTER_A_REFUSED_START)
        cause = f"{name} gave the error {error.code}"
        return Outcome("failed", cause, f"{agent.tail}\n{words_of(error)}")
    if isinstance(error, TimeoutError):
        cause = f"{name} did not start within {LONGEST_START:g} s"
    elif isinstance(error, ConnectionError):
        cause = f"{name} ended with status {status}"
    elif isinstance(error, OSError):
        return held(f"cannot run {name}: {error.strerror}; if it is a script, check its #! line")
    else:
        cause = f"{name} gave an answer that breaks the protocol ({type(error).__name__})"
    if agent.stray_lines and not agent.session:
        cause += ", and what it wrote on stdout is not the Agent Client Protocol"
    return Outcome("failed", cause, agent.tail)
