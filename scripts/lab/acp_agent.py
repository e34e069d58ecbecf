"""A small agent on the protocol's SDK, for the tests and the benchmark.

It answers `turn N`, counting the turns of its conversation, and notes each prompt in the file
`prompts`. A word in capitals in the prompt, or a file of that name in its folder, makes it
misbehave as a real agent was seen to.
"""

import asyncio
import json
import os
import re
import subprocess
import time
import uuid
from pathlib import Path
from typing import Any, cast

import acp
from acp import schema

_OPTIONS = [
    schema.PermissionOption(option_id=kind, name=kind, kind=kind)
    for kind in ("allow_always", "allow_once", "reject_once")
]
_MODES = schema.SessionModeState(
    current_mode_id="auto",
    available_modes=[
        schema.SessionMode(id=name, name=name)
        for name in ("auto", "default", "acceptEdits", "workspace-write")
    ],
)


async def _wait_while(file: str) -> None:
    """It writes in the file, to show that it has come this far."""
    if os.path.exists(file):
        Path(file).write_text("waiting")
    while os.path.exists(file):
        await asyncio.sleep(0.02)


class SmallAgent:
    def __init__(self) -> None:
        self._cancelled, self._mode = asyncio.Event(), "auto"
        self._tasks: set[asyncio.Task[Any]] = set()

    def on_connect(self, client: Any) -> None:
        self._client = client

    async def initialize(self, **_: Any) -> schema.InitializeResponse:
        await _wait_while("STARTING")
        able = schema.AgentCapabilities(load_session=not os.path.exists("FORGETFUL"))
        return schema.InitializeResponse(protocol_version=1, agent_capabilities=able)

    async def new_session(self, **_: Any) -> schema.NewSessionResponse:
        if os.path.exists("LOGGED_OUT"):
            raise acp.RequestError.auth_required()
        Path(session := f"session-{uuid.uuid4().hex}").touch()
        return schema.NewSessionResponse(session_id=session, modes=_MODES)

    async def load_session(self, session_id: str, **_: Any) -> schema.LoadSessionResponse:
        if not os.path.exists(session_id):
            raise acp.RequestError.resource_not_found()
        if os.path.exists("UNLOADABLE"):
            with open("loads", "a") as file:
                file.write(".")
            raise acp.RequestError(
                -32603, "Internal error", json.loads(Path("UNLOADABLE").read_text())
            )
        await _wait_while("LOADING")
        await self._say(session_id, "history")
        return schema.LoadSessionResponse(modes=_MODES)

    async def set_session_mode(self, mode_id: str, **_: Any) -> None:
        self._mode = mode_id

    async def cancel(self, **_: Any) -> None:
        self._cancelled.set()

    async def _say(self, session: str, text: str) -> None:
        content = schema.TextContentBlock(type="text", text=text)
        chunk = schema.AgentMessageChunk(session_update="agent_message_chunk", content=content)
        await self._client.session_update(session_id=session, update=chunk)

    async def prompt(self, session_id: str, prompt: list[Any], **_: Any) -> schema.PromptResponse:
        at, text = time.monotonic(), prompt[0].text
        self._cancelled.clear()
        with open("prompts", "a") as file:
            seen = {"at": at, "pid": os.getpid(), "session": session_id, "mode": self._mode}
            print(json.dumps(seen | {"text": text}), file=file)
        with open(session_id, "a") as file:
            file.write("!" if "POISON" in text else ".")
        is_first_try = 'repeat="perhaps"' not in text
        if "MUTTER" in text:
            os.write(2, text.encode())
        if "CRASH" in text and is_first_try:
            os._exit(3)
        if "GARBAGE" in text:
            os.write(1, b'Loading sk-secret...\n[1]\n\xff\n{"jsonrpc": "2.0", "id": []}\n{50%} ')
        if "!" in Path(session_id).read_text() or os.path.exists("NO_CREDIT"):
            raise acp.RequestError(-32603, "Internal error: API Error: 400 It is refused")
        if os.path.exists("REFUSED"):
            await self._say(session_id, "API Error: 402")
            quote = f" for {found[0]}" if (found := re.search("QUOTE .*", text)) else ""
            raise acp.RequestError(-32603, f"Internal error: API Error: 402{quote}")
        if "ASK" in text:
            await self._ask(session_id, waits="FORGET" not in text)
        if "HANG" in text and is_first_try:
            Path("child").write_text(f"{subprocess.Popen(['sleep', '600']).pid}\n")
            while not (self._cancelled.is_set() or os.path.exists("GO_ON")):
                await asyncio.sleep(0.02)
            if self._cancelled.is_set():
                return schema.PromptResponse(stop_reason="cancelled")
        if found := re.search(r'id="(\w+)".*\nREPLY', text):
            subprocess.run(["inboxd", "reply", found[1], "by myself"], capture_output=True)
        if found := re.search(r"HAND OUT TO (\w+)", text):
            subprocess.run(["inboxd", "send", found[1], "a part of it"], capture_output=True)
        if found := re.search(r"JOB (\w+)", text):
            job = await asyncio.create_subprocess_exec(
                "sh", "-c", f"until [ -e {found[1]} ]; do sleep 0.02; done; true",
                start_new_session=True,
            )  # fmt: skip
            call = schema.ToolCallStart(
                session_update="tool_call", tool_call_id="2", title="job", kind="execute"
            )
            await self._client.session_update(session_id=session_id, update=call)
            self._tasks.add(asyncio.create_task(self._report_on(job, session_id, text)))
        if not ("SILENT" in text or os.path.exists("SILENT")):
            await self._say(session_id, f"turn {os.path.getsize(session_id)}")
        return schema.PromptResponse(stop_reason="end_turn")

    async def _report_on(self, job: asyncio.subprocess.Process, session: str, text: str) -> None:
        await job.wait()
        if "LATER" in text:
            await self._ask(session, waits=True)
        await self._say(session, " ".join(["the job has ended", *re.findall(r"sk-\w+", text)]))

    async def _ask(self, session: str, *, waits: bool) -> None:
        """As with Codex, the request has only the id of a call that was announced before."""
        call = schema.ToolCallStart(
            session_update="tool_call", tool_call_id="1", title="inboxd-member: send_message",
            kind="execute", raw_input={"command": "git push"},
        )  # fmt: skip
        await self._client.session_update(session_id=session, update=call)
        request = self._client.request_permission(
            session_id=session, tool_call=schema.ToolCallUpdate(tool_call_id="1"), options=_OPTIONS
        )
        if waits:
            await self._say(session, f"{getattr((await request).outcome, 'option_id', None)}, ")
        else:
            self._tasks.add(asyncio.create_task(request))


if __name__ == "__main__":
    asyncio.run(acp.run_agent(cast(acp.Agent, SmallAgent())))
