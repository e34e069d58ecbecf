"""What the launcher needs to know of a coding agent. Each module in ../clients fills this in."""

import json
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any, ClassVar

from inboxd import ConfigError
from inboxd.agents.launch.calls import Call

Json = dict[str, Any]
SERVER_NAME = "inboxd-mail"  # not `inboxd`, so that we pre-approve no server of the user's own
WAKE_LINE = "You have mail from your team, which inboxd has attached."


class Moment(Enum):
    """What a hook's call means."""

    START = auto()  # of a session
    PROMPT = auto()  # a prompt is about to go to the model
    TOOL = auto()  # so is a tool's result
    END = auto()  # the model has finished its turn
    IDLE = auto()  # the turn is over, perhaps by an interruption or an error
    RECEIPT = auto()  # the model has begun to answer the input's `text`
    PERMISSION = auto()  # a dialog has opened


class Row(Enum):
    """What a row of the agent's transcript is."""

    INPUT = auto()  # it is for the model
    OUTPUT = auto()  # the model wrote it, so it had the input before it
    REWIND = auto()  # input too, but input before it that got no answer may have been dropped
    INTERRUPTION = auto()  # the same, and the turn is over


@dataclass(frozen=True)
class Launch:
    """What is settled before the agent starts."""

    program: str
    args: Sequence[str]
    folder: Path  # ours alone, and removed afterwards
    mcp_command: Sequence[str]
    variables: Mapping[str, str]  # for the agent, and so for its shell and its MCP server
    primer: str
    relays_approvals: bool = False

    @property
    def socket(self) -> str:
        return str(self.folder / "socket")

    @property
    def hook(self) -> str:
        """With `exec`, the hook's parent is the agent, which tells a nested run from ours."""
        script = str(Path(__file__).with_name("hook.py"))
        return shlex.join(["exec", sys.executable, "-I", "-S", script, self.socket])

    @property
    def mcp_server(self) -> Json:
        command, *args = self.mcp_command
        return {"command": command, "args": args, "env": dict(self.variables)}


@dataclass
class Plan:
    argv: list[str]
    variables: dict[str, str] = field(default_factory=dict)
    files: dict[Path, str | Json] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # for the user, at the start
    server: list[str] | None = None  # runs beside the agent, which starts once it `is_up`
    is_up: Callable[[], bool] = lambda: True
    is_headless: bool = False
    can_be_woken: bool = True  # other than by typing


def hooks_for(command: str, events: Sequence[str]) -> Json:
    return {event: [{"hooks": [{"type": "command", "command": command}]}] for event in events}


def merged(theirs: str | bytes, source: str, ours: Json) -> Json:
    """Our settings added to JSON ones that they would otherwise take the place of."""
    try:
        return _added(json.loads(theirs), ours)
    except (ValueError, TypeError, AttributeError) as error:
        raise ConfigError(
            f"{source}: inboxd can add only to a plain JSON object: {error}"
        ) from None


def _added(theirs: Json, ours: Json) -> Json:
    both = theirs | ours
    for key in theirs.keys() & ours.keys() - {SERVER_NAME}:
        is_list = isinstance(ours[key], list)
        both[key] = theirs[key] + ours[key] if is_list else _added(theirs[key], ours[key])
    return both


class Client:
    """One is made for each launch."""

    title: ClassVar[str]
    tried: ClassVar[str]  # the newest version that scripts/check-agents has run
    moments: ClassVar[Mapping[str, Moment]]  # by the name of the hook's event
    # A wake that is sent in mid-turn leads to a PROMPT at the next tool boundary.
    wakes_mid_turn: ClassVar[bool] = False
    wake_carries_mail: ClassVar[bool] = False  # since it fires no hook
    records_mail_at_end: ClassVar[bool] = True  # in the transcript
    prompts_again_at_end: ClassVar[bool] = False  # going on with a turn fires a PROMPT
    reports_receipts: ClassVar[bool] = False  # in place of a transcript

    def plan(self, launch: Launch) -> Plan:
        raise NotImplementedError

    def process_of(self, call: Call) -> int:
        return call.pid

    def moment_of(self, call: Call) -> Moment | None:
        """None for a call that must get no mail, such as a subagent's."""
        return None if call.input.get("agent_id") else self.moments.get(call.event)

    def answer(self, call: Call, text: str) -> Json:
        """The hook's output that gives `text` to the model."""
        if self.moments[call.event] is Moment.END:
            return {"decision": "block", "reason": text}
        return {"hookSpecificOutput": {"hookEventName": call.event, "additionalContext": text}}

    def kind_of(self, row: Json) -> Row | None:
        return None

    def is_idle_since(self, moment: float) -> bool:
        """For an agent whose turn can end with no sign in a hook or the transcript."""
        return False

    def wake(self, text: str) -> bool:
        """Start a turn, if there is a way other than a monitor or typing. Runs in a thread."""
        return False
