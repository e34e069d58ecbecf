"""The host's end of its socket, which hooks and plugins call.

A caller sends fields that each end in NUL: the agent's process id, its `NAME=value` variables, an
empty field, and the hook's JSON input. A `Monitor` stays connected, to be woken through. If
it has `holds_the_seat`, the session leaves its project's team when it hangs up.
Each answer ends in NUL too, and the caller sends a byte once it has passed that on. An empty answer
tells the caller to wait for the next with no time-out, as a `Dialog` that `waits` does.
"""

import json
import os
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import anyio
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteReceiveStream

from inboxd.runtime import log

Json = dict[str, Any]
GONE = (anyio.EndOfStream, anyio.IncompleteRead, anyio.BrokenResourceError, OSError)
_MOST_BYTES = 256 << 20  # a hook's input holds a tool's whole result


@dataclass(frozen=True)
class Call:
    """What one run of a hook sends."""

    pid: int
    env: Mapping[str, str]
    input: Mapping[str, Any]

    @classmethod
    def decode(cls, head: bytes, payload: bytes) -> "Call":
        pid, *pairs = os.fsdecode(head).split("\0")
        env = {name: value for name, _, value in (pair.partition("=") for pair in pairs)}
        return cls(int(pid), env, dict(json.loads(payload.decode(errors="replace"))))

    @property
    def name(self) -> str:
        """The agent's name for what has happened, such as `SessionStart`."""
        return str(self.input.get("hook_event_name", ""))


class Caller:
    """The connection to a hook or a monitor."""

    def __init__(self, stream: ByteStream) -> None:
        self._stream, self._incoming = stream, BufferedByteReceiveStream(stream)

    async def read(self) -> Call:
        head = await self._incoming.receive_until(b"\0\0", _MOST_BYTES)
        return Call.decode(head, await self._incoming.receive_until(b"\0", _MOST_BYTES))

    async def tell(self, text: str) -> bool:
        """Answer a hook. Returns whether the hook passed the text on to the agent."""
        with suppress(*GONE):
            await self._stream.send(text.encode() + b"\0")
            return bool(await self._incoming.receive(1))
        return False

    async def push(self, text: str) -> None:
        """Send with no wait for the caller's byte, which a running `stay` reads."""
        await self._stream.send(text.encode() + b"\0")

    async def stay(self) -> None:
        """Turn the caller's time-out off, and return when it hangs up."""
        with suppress(*GONE):
            await self.push("")
            while True:
                await self._incoming.receive()


async def take_call(stream: ByteStream, answer: Callable[[Call, Caller], Awaitable[None]]) -> None:
    async with stream:
        try:
            caller = Caller(stream)
            await answer(await caller.read(), caller)
        except GONE:
            pass
        except Exception as error:  # the hook then prints nothing, and the turn goes on
            log.error("hook_failed", cause=log.safe_cause(error))
