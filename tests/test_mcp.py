"""The MCP server, through the SDK's own client over stdio."""

import json
from contextlib import asynccontextmanager

import anyio
import pytest
from mcp import Client, StdioServerParameters, stdio_client

import inboxd
from lab.sandbox import INBOXD
from support import send, texts, watching

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


@asynccontextmanager
async def tools(box):
    server = StdioServerParameters(command=INBOXD, args=["mcp", "--as", "worker@demo"], env=box.env)
    async with Client(stdio_client(server)) as client:

        async def call(tool, **arguments):
            result = await client.call_tool(tool, arguments)
            text = result.content[0].text
            return f"error: {text}" if result.is_error else json.loads(text)

        call.names = {tool.name for tool in (await client.list_tools()).tools}
        yield call


async def test_mail_is_sent_read_and_answered(box, demo):
    async with tools(box) as call:
        assert [each["to"] for each in await call("send_message", to="lead", text="hi")] == [
            "lead@demo"
        ]
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: inboxd.asend("worker@demo", "cut \ud83d", sender="other"))
            (message,) = await call("read_messages", wait=40)
        assert (message["from"], message["text"], box.flags()) == ("other", "cut \ud83d", [True])
        assert await call("read_messages") == []
        await call("reply", id=message["id"], text="answer")
        with watching("other@demo", lambda event: inboxd.reply(event, "42"), since="now"):
            assert (await call("ask", to="other", text="?"))["text"] == "42"
    assert (texts(box.entries("lead")), texts(box.entries("other"))) == (["hi"], ["answer", "?"])


async def test_teams_are_made_listed_and_deleted_and_errors_say_why(box, demo):
    async with tools(box) as call:
        assert call.names == {
            "send_message", "read_messages", "ask", "reply", "list_members", "create_team",
            "delete_team",
        }  # fmt: skip
        assert (await call("list_members"))["members"] == ["lead", "worker", "other"]
        assert (await call("create_team", name="new", members=["a"]))["leader"] == "worker"
        await call("send_message", to="a@new", text="hi")
        assert "1 unread message" in await call("delete_team", name="new")
        assert await call("delete_team", name="new", force=True) == {"deleted": "new"}
        assert "did you mean 'lead'" in await call("send_message", to="leed", text="hi")
        own = send({"type": "permission_request", "request_id": "r"}, "lead@demo", "worker")
        assert "not to you" in await call("reply", id=own.id, approve=True)
