"""What an agent says in one turn: its last words, its tool calls, and whether its API refused it.

This does no input or output. Agents put what we need under keys of their own, so it reads the
updates as plain JSON.
"""

import re
from typing import Any

from inboxd.agents.calls import Json
from inboxd.agents.clients import program_calling_itself
from inboxd.agents.clients.base import MEMBER_SERVER_NAME
from inboxd.values.text import encodable, one_line

_OUR_TOOL = re.compile(rf"mcp__{MEMBER_SERVER_NAME}__[a-z]+(_[a-z]+)*")
_COPILOTS_ERROR = re.compile(
    r"Error: .{0,200}(\b[45]\d\d\b|API|limit|quota|overloaded|fetch failed|connect)", re.IGNORECASE
)
_TOLD_OF_A_CALL = ("title", "kind", "locations", "content")


def at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


class Turn:
    def __init__(self, agent: str) -> None:
        """`agent` is the name that it gives itself, in lower case."""
        self.aside = ""  # the last thing that the agent itself said, as against its model
        self.doing = "the model is at work"
        self.is_refused = False  # by its API, though the turn ends as if all were well
        self.has_worked = False  # it has called a tool that is not ours
        self.has_called = False  # any tool
        self.has_run_a_command = False
        self.rejections: list[str] = []  # a line for each call that was not permitted
        self._agent = agent
        self._message_id: object = None
        self._chunks: list[str] = []  # adding each to one string would copy all before it
        self._calls: dict[str, Json] = {}

    @property
    def words(self) -> str:
        return encodable("".join(self._chunks))

    @property
    def has_begun(self) -> bool:
        """Whether the model has said or done anything."""
        return bool(self._chunks) or self.has_called

    def on_update(self, update: Json) -> None:
        match update.get("sessionUpdate"):
            case "agent_message_chunk" if not program_calling_itself(self._agent).is_notice(update):
                self._on_words(at(update, "content", "text"), update.get("messageId"))
            case "user_message_chunk":  # what came before this was history
                self._chunks = []
            case "tool_call":
                call, self._chunks = self.call_with(update), []
                self.doing = f"it runs {title_of(call)}"
            case "tool_call_update":
                call = self.call_with(update)
                is_over = call.get("status") in ("completed", "failed")
                self.doing = "the model is at work" if is_over else f"it runs {title_of(call)}"
                # OpenCode never asks about a mail tool, and names it only in the title.
                is_ours = is_our_tool(call) or title_of(call).startswith(MEMBER_SERVER_NAME)
                self.has_worked |= is_over and not is_ours
                if is_over:  # a long turn would otherwise keep the output of every call
                    del self._calls[str(update.get("toolCallId"))]
            case "session_info_update":
                status = at(update, "_meta", "codex", "threadStatus", "type")
                self.is_refused |= status == "systemError"

    def _on_words(self, text: object, message_id: object) -> None:
        if not (text and isinstance(text, str)):
            return
        if not message_id and program_calling_itself(self._agent).gives_asides_no_id:
            self.aside = text
            return
        if "copilot" in self._agent:  # it gives its API's error as the turn's last chunk
            self.is_refused = bool(_COPILOTS_ERROR.match(text))
        if message_id != self._message_id:
            self._chunks, self._message_id = [], message_id
        self._chunks.append(text)

    def call_with(self, news: Json) -> Json:
        """All that is known of a call. A permission request may have little but its id."""
        call = self._calls.setdefault(str(news.get("toolCallId")), {})
        meta = [each for each in (call.get("_meta"), news.get("_meta")) if isinstance(each, dict)]
        call |= {key: value for key, value in news.items() if value}
        call["_meta"] = {key: value for each in meta for key, value in each.items()}
        self.has_called = True
        self.has_run_a_command |= call.get("kind") == "execute"
        return call


def title_of(call: Json) -> str:
    return one_line(str(call.get("title") or call.get("name") or call.get("kind") or "a tool"), 100)


def is_our_tool(call: Json) -> bool:
    """It goes only by what the agent itself vouches for, since a model can choose a title."""
    meta = call.get("_meta")
    return MEMBER_SERVER_NAME in (
        at(meta, "claudeCode", "mcpServer", "name"),
        at(meta, "gemini-cli", "mcp", "server_name"),
        at(meta, "is_mcp_tool_call") and at(call, "rawInput", "server"),  # Codex
    ) or any(
        _OUR_TOOL.fullmatch(str(name))
        for name in (at(meta, "toolName"), at(meta, "claudeCode", "toolName"))
    )


def request_for(call: Json) -> tuple[str, Json]:
    """The tool's name and its input, as an approver is shown them."""
    name = call.get("name") or at(call, "_meta", "toolName") or call.get("kind") or "a tool"
    given = call.get("rawInput") or {}
    # The model chooses the arguments' names, and one must not be overwritten by a key of ours.
    is_flat = isinstance(given, dict) and not any(str(key).startswith("its ") for key in given)
    arguments = given if is_flat else {"arguments": given}
    # The approver reads all of this, so what only repeats an argument is left out.
    said = [name, *arguments.values()]
    told = {
        f"its {key}": value
        for key in _TOLD_OF_A_CALL
        if (value := _plain(call.get(key, name))) not in said
    }
    return str(name), arguments | told


def _plain(value: Any) -> Any:
    """A list of one text or one path is given as just that."""
    match value:
        case [{"type": "content", "content": {"type": "text", "text": str(text)}}]:
            return text
        case [{"path": str(path)}]:
            return path
    return value
