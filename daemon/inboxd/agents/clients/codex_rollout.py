"""What Codex's transcript, which it calls a rollout, says of mail and of the turn. Undocumented.

Its model calls tools from a script. A script that takes long is left running in the background,
and its hooks then fire while the model is at its next answer, or after the turn.
"""

import math

from inboxd.agents.calls import Json
from inboxd.agents.courier import RowKind

_CALLS = ("function_call", "custom_tool_call")


class Rollout:
    """Gets each row in order."""

    def __init__(self) -> None:
        self.is_end_reported = True  # by a hook, of the latest turn that had a prompt
        self._turn: object = None  # the id of the latest
        self._open_calls: set[object] = set()  # the model's calls that have no result yet
        self._has_seen_a_call = False  # so we can read them, and none being open means something
        self._latest_input = 0  # its place in the conversation

    def saw_prompt(self, turn: object) -> None:
        self._turn, self.is_end_reported = turn, False

    def waits_for_tools_of(self, turn: object) -> bool:
        """Whether the model's next request will begin only after a tool of that turn has ended."""
        if not self._has_seen_a_call:
            return True
        return bool(self._open_calls) and self._turn in (None, turn)

    def kind_of(self, row: Json) -> RowKind | None:
        if row["type"] == "compacted":
            return RowKind.REWIND
        item, kind = row["payload"], row["payload"]["type"]
        if row["type"] == "event_msg":
            return self._kind_of_event(kind, item)
        if row["type"] != "response_item":
            return None
        places = row.get("metadata") or {}
        if kind.endswith("_output") or item.get("role") in ("user", "developer"):
            self._open_calls.discard(item.get("call_id"))
            self._latest_input = places.get("history_sequence", 0)
            return RowKind.INPUT
        # Codex starts a tool while the answer still streams, so input can come between its rows.
        # A row also says how far its request went. For a summary that is short of the last input.
        is_stale = self._open_calls or (
            places.get("sampled_through_sequence", math.inf) < self._latest_input
        )
        if kind in _CALLS:
            self._open_calls.add(item.get("call_id"))
            self._has_seen_a_call = True
        return None if is_stale else RowKind.OUTPUT

    def _kind_of_event(self, kind: str, event: Json) -> RowKind | None:
        if kind == "task_started":
            self._turn = event["turn_id"]
            self._open_calls.clear()
        if kind != "task_complete":
            return None
        # No hook reports the end of a turn that fails, or whose prompt another hook refuses.
        if event.get("error"):
            return RowKind.REFUSAL
        is_unreported = event["turn_id"] == self._turn and not self.is_end_reported
        return RowKind.INTERRUPTION if is_unreported else None
