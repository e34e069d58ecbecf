"""The MCP server, through the SDK's own client over stdio."""

import json
import subprocess
import sys
from contextlib import asynccontextmanager

import anyio
import pytest
from mcp import Client, StdioServerParameters, stdio_client

import inboxd
from lab.sandbox import INBOXD
from support import entry, send, texts, watching

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


@asynccontextmanager
async def tools(box, *flags, via=()):
    command, *args = *via, INBOXD, "mcp", "--as", "worker@demo", *flags
    server = StdioServerParameters(command=command, args=args, env=box.env)
    async with Client(stdio_client(server)) as client:

        async def call(tool, **arguments):
            result = await client.call_tool(tool, arguments)
            text, call.last = result.content[0].text, result
            assert result.is_error or isinstance(result.structured_content, dict)
            return f"error: {text}" if result.is_error else json.loads(text)

        call.hints = {tool.name: tool.annotations for tool in (await client.list_tools()).tools}
        call.client = client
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


async def test_a_client_that_gave_up_its_probe_can_still_shake_hands(box, demo):
    client = {"name": "copilot", "version": "1"}
    envelope = {"protocolVersion": "2026-07-28", "clientInfo": client, "clientCapabilities": {}}
    probe = {"_meta": {f"io.modelcontextprotocol/{key}": its for key, its in envelope.items()}}
    hello = {"protocolVersion": "2025-11-25", "clientInfo": client, "capabilities": {}}
    line = INBOXD, "mcp", "--as", "worker@demo"
    with subprocess.Popen(line, env=box.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as mcp:
        for id_, (method, params) in enumerate([("server/discover", probe), ("initialize", hello)]):
            request = {"jsonrpc": "2.0", "id": id_, "method": method, "params": params}
            mcp.stdin.write(json.dumps(request).encode() + b"\n")
        mcp.stdin.flush()
        answers = [json.loads(mcp.stdout.readline()) for _ in range(2)]
    assert [each.get("error") for each in answers] == [None, None]
    assert mcp.returncode == 0


async def test_teams_are_made_listed_and_deleted_and_errors_say_why(box, demo):
    async with tools(box) as call:
        assert call.hints.keys() == {
            "send_message", "read_messages", "ask", "reply", "list_members", "create_team",
            "delete_team", "fetch_messages", "unsend",
        }  # fmt: skip
        assert [name for name, hints in call.hints.items() if hints.destructive_hint] == [
            "delete_team"
        ]
        assert (await call("list_members"))["members"] == ["lead", "worker", "other"]
        assert (await call("create_team", name="new", members=["a"]))["leader"] == "worker"
        await call("send_message", to="a@new", text="hi")
        assert "1 unread message" in await call("delete_team", name="new")
        assert await call("delete_team", name="new", force=True) == {"deleted": "new"}
        assert "did you mean 'lead'" in await call("send_message", to="leed", text="hi")
        own = send({"type": "permission_request", "request_id": "r"}, "lead@demo", "worker")
        assert "not to you" in await call("reply", id=own.id, approve=True)


async def test_a_backlog_comes_in_pages_and_only_a_page_is_marked_read(box, demo):
    sent = [f"{number} " + 'é"' * 200 for number in range(30)]
    box.put([entry(text) for text in sent])
    got = []
    async with tools(box) as call:
        while page := await call("read_messages"):
            got += texts(page)
            assert len(call.last.content[0].text.encode()) <= 8000
            assert call.last.structured_content["more"] == box.flags().count(False) == 30 - len(got)
    assert got == sent


async def test_the_rest_of_a_long_message_read_mail_and_a_thread_can_be_fetched(box, demo):
    long = send("".join(f"{number}你\n" for number in range(6000)))
    async with tools(box) as call:
        (part,) = await call("read_messages")
        assert "fetch_messages" in call.last.content[1].text
        text = part["text"]
        while "next_offset" in part:
            (part,) = await call("fetch_messages", id=long.id, offset=part["next_offset"])
            text += part["text"]
        assert text == long.text
        await call("reply", id=long.id, text='{"looks": "like JSON"}')
        rest = await call("fetch_messages", id=long.id, thread=True, offset=1)
        assert texts(rest) == ['{"looks": "like JSON"}']
        send("newest")
        assert (texts(await call("fetch_messages")), box.flags()) == (["newest"], [True, False])


async def is_waiting():
    with anyio.fail_after(40):
        while not (await inboxd.astatus()).subscriptions:
            await anyio.sleep(0.01)


async def test_a_wait_that_the_client_gave_up_is_ended_by_its_next_call(box, demo):
    async with tools(box) as call:
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: call("read_messages", wait=3600))
            await is_waiting()
            presence = (await call("list_members"))["presence"]
        send()
        assert (presence["lead"]["state"], box.flags()) == ("unattended", [False])
        assert texts(await call("read_messages")) == ["hello"]


async def until_asked(address="other@demo"):
    with anyio.fail_after(40):
        while not (found := await inboxd.arequests(address)):
            await anyio.sleep(0.05)
    return found[0]


async def test_a_parallel_call_does_not_end_an_ask(box, demo):
    async def beside():
        question = await until_asked()
        await call("list_members")
        await call("read_messages")
        await inboxd.areply(question, "42")

    async with tools(box) as call, anyio.create_task_group() as group:
        group.start_soon(beside)
        assert (await call("ask", to="other", text="?"))["text"] == "42"


async def test_an_ask_that_the_client_gave_up_is_ended_by_a_later_read(box, demo):
    hasty = "import sys, inboxd.agents.mcp_reading as it; it.PARALLEL_WITHIN = 0; del sys.argv[1]"
    via = [sys.executable, "-c", f"{hasty}; from inboxd.__main__ import main; main()"]
    async with tools(box, via=via) as call:
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: call("ask", to="other", text="?"))
            question = await until_asked()
            await call("read_messages")
        await inboxd.areply(question, "late")
        assert texts(await call("read_messages")) == ["late"]


async def test_an_ask_gives_way_to_a_question(box, demo):
    async def ask_back():
        await until_asked()
        box.put([entry("first tell me", "other", ask=True)])

    async with tools(box) as call, anyio.create_task_group() as group:
        group.start_soon(ask_back)
        assert await call("ask", to="other", text="?") == {"answered": False}
        assert "a question from other has come for you" in call.last.content[1].text


async def test_a_glob_is_asked_and_the_silent_are_named(box, demo):
    with watching("other@demo", lambda event: inboxd.reply(event, "here"), mark_read=True):
        async with tools(box) as call:
            assert texts(await call("ask", to="*", text="?", timeout=4)) == ["here"]
            assert "no answer from lead@demo" in call.last.structured_content["notes"][0]


async def test_mail_is_steered_and_only_ones_own_is_unsent(box, demo):
    async with tools(box) as call:
        (sent,) = await call("send_message", to="lead", text="a", priority="urgent", after="1h")
        await call("reply", id=send().id, text="b", priority="quiet", expires="1h")
        first, second = box.entries("lead")
        assert (first["priority"], second["priority"]) == ("urgent", "quiet")
        assert ("not_before" in first, "expires_at" in second) == (True, True)
        assert "in the past" in await call("send_message", to="lead", text="c", after="yesterday")
        assert (await call("unsend", id=sent["id"]))["unsent"] is True
        assert "not from you" in await call("unsend", id=send().id)
        (read,) = await inboxd.aread("lead@demo")
        assert "too late to unsend" in await call("unsend", id=read.id)
        assert (await call("unsend", id=read.id, erase=True))["erased"] is True


async def test_a_question_is_steered_too(box, demo):
    async with tools(box) as call:
        await call("ask", to="other", text="?", timeout=0.1, priority="urgent", expires="1h")
    (question,) = box.entries("other")
    assert (question.get("priority"), "expires_at" in question) == ("urgent", True)


async def test_the_tools_tell_who_is_blocked(box, demo):
    with inboxd.Reporter("agent") as reporter:
        reporter.describe("other@demo", reason="dialog", agent="codex")
        async with tools(box) as call:
            (sent,) = await call("send_message", to="other", text="hi")
            assert (sent["state"], sent["reason"]) == ("blocked", "dialog")
            assert "other@demo is blocked" in call.last.structured_content["notes"][0]
            row = (await call("list_members"))["presence"]["other"]
            assert (row["state"], row["reason"], row["agent"]) == ("blocked", "dialog", "codex")


async def test_mail_that_did_not_fit_a_page_can_still_be_unsent(box, demo):
    _, second = send("a" * 7000), send("b" * 7000)
    async with tools(box) as call:
        assert len(await call("read_messages")) == 1
    assert inboxd.unsend(second)[0].unsent


async def test_a_cancelled_wait_consumes_nothing_and_a_long_one_sends_progress(box, demo):
    async with tools(box) as call:
        with anyio.CancelScope() as scope:

            async def cancel(*_):
                scope.cancel()

            await call.client.call_tool("read_messages", {"wait": 3600}, progress_callback=cancel)
        assert scope.cancelled_caught
        while (await inboxd.astatus()).subscriptions:
            await anyio.sleep(0.01)
        send()
        assert texts(await call("read_messages")) == ["hello"]


async def test_a_launched_agents_tools_take_no_mail_and_delete_no_team(box, demo):
    send()
    async with tools(box, "--launched") as call:
        assert "Unknown tool" in await call("read_messages")
        assert not any(hints.destructive_hint for hints in call.hints.values())
        assert not {"create_team", "delete_team"} & set(call.hints)
    assert box.flags() == [False]


async def test_a_backlog_that_is_longer_than_one_take_is_counted_in_full(box, demo):
    sent = [str(number) for number in range(400)]
    box.put([entry(text) for text in sent])
    got = []
    async with tools(box) as call:
        while page := await call("read_messages"):
            got += texts(page)
            assert call.last.structured_content["more"] == 400 - len(got)
    assert got == sent


async def test_mail_that_another_consumer_holds_is_not_counted_as_more_to_read(box, demo):
    send("held")
    async with inboxd.listen("worker@demo") as other, tools(box) as call:
        await anext(other)
        assert (await call("read_messages"), call.last.structured_content["more"]) == ([], 0)
        send("free")
        assert texts(await call("read_messages")) == ["free"]
        assert call.last.structured_content["more"] == 0


async def test_a_sender_from_another_team_is_shown_with_its_team_and_answered_there(box, demo):
    inboxd.create_team("shop", "lead")
    send(sender="lead@shop")
    async with tools(box) as call:
        (message,) = await call("read_messages")
        assert message["from"] == (await call("fetch_messages"))[0]["from"] == "lead@shop"
        assert (await call("reply", id=message["id"], text="hi"))["to"] == "lead@shop"


async def test_the_model_is_told_when_a_recipient_has_left_or_nobody_reads_its_mail(box, demo):
    asked = send(sender="other")
    inboxd.leave_team("other@demo")
    async with tools(box) as call:
        for to, said in (("other", "other@demo has left"), ("lead", "Nobody is reading")):
            await call("send_message", to=to, text="hi")
            assert said in call.last.content[1].text
            result = await call("ask", to=to, text="?", timeout=0.1)
            assert said in f"{result} {call.last.content}"
        await call("reply", id=asked.id, text="hi")
        assert "has left" in call.last.structured_content["notes"][0]
        with watching("lead@demo", mark_read=True):
            await call("send_message", to="*", text="hi")
            assert "notes" not in call.last.structured_content


async def test_a_wait_outlasts_the_removal_of_the_state_folder(box, demo):
    async def remove_and_send():
        while not list(box.state.glob("bells/*")):
            await anyio.sleep(0.01)
        box.state.rename(box.home / "removed")
        await inboxd.asend("worker@demo", "after", sender="lead")

    async with tools(box) as call:
        async with anyio.create_task_group() as group:
            group.start_soon(remove_and_send)
            with anyio.fail_after(40):
                page = await call("read_messages", wait=50)
        assert (texts(page), box.flags()) == (["after"], [True])


async def test_on_a_full_disk_reading_says_so_and_takes_nothing(box, demo, namespaces):
    box.state.mkdir()
    fill = f"mount -t tmpfs -o size=64k tmpfs {box.state}; cat /dev/zero > {box.state}/x 2>&-"
    send()
    async with tools(box, via=[*namespaces, "sh", "-c", f'{fill}; exec "$@"', "sh"]) as call:
        assert "journal" in await call("read_messages")
        assert (await call("send_message", to="lead", text="hi"))[0]["to"] == "lead@demo"
    assert (box.flags(), texts(box.entries("lead"))) == ([False], ["hi"])


async def test_a_task_is_open_until_the_model_replies_and_it_can_close_its_own(box, demo):
    given = inboxd.send("worker@demo", "Add /orders", sender="lead", task=True)[0]
    async with tools(box) as call:
        assert (await call("read_messages"))[0]["awaits"] == "reply"
        await call("reply", id=given.id, text="Begun", progress=True)
        await call("send_message", to="lead", text="Added", task=False)
        assert f"does not answer their task {given.id}" in call.last.content[-1].text
        (mine,) = await call("send_message", to="other", text="Test it")
        listed = (await call("list_members"))["tasks"]
        assert [(each["to"], each["state"]) for each in listed] == [
            ("worker", "working"), ("other", "waiting"),
        ]  # fmt: skip
        inboxd.read("other@demo")
        await call("unsend", id=mine["id"])
        await call("reply", id=given.id, text="Added")
    assert [each.state for each in inboxd.tasks(all=True)] == ["done", "cancelled"]


async def test_errors_name_tools_and_an_ask_that_times_out_is_still_open(box, demo):
    async with tools(box) as call:
        assert (await call("send_message", to="zzz", text="?")).endswith("list_members lists them")
        assert (await call("reply", id="ab", text="?")).endswith("fetch_messages lists them")
        assert await call("ask", to="lead", text="?", timeout=0.1) == {"answered": False}
        said = " ".join(each.text for each in call.last.content)
        assert "still open" in said and "`inboxd" not in said
