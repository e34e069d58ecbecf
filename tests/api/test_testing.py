"""What helps those who embed us: `inboxd.testing`, a bounded shutdown, and `help()`."""

import inspect
import os
import re
import subprocess
import threading
import typing

import anyio
import pytest

import inboxd
from inboxd import testing
from support import send, texts

pytestmark = pytest.mark.anyio


def parameters(call):
    for parameter in inspect.signature(call).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            for keys in typing.get_args(parameter.annotation):
                yield from (f"{key}=" for key in keys.__annotations__)
        elif parameter.kind is parameter.VAR_POSITIONAL:
            yield "*"
        elif parameter.name != "self":
            yield parameter.name + "=" * (parameter.kind is parameter.KEYWORD_ONLY)


async def test_a_poller_made_before_the_scratch_team_leaves_real_mail_alone(box, demo):
    send("real")
    poller, before = inboxd.Poller(roots=box.root), dict(os.environ)

    @poller.on_message("worker@demo", name="n", mark_read=True, backoff=0)
    async def handle(event):
        assert event.attempt == 2
        await inboxd.asend("lead@demo", event.text.upper(), sender="worker", roots=box.root)

    with testing.scratch_team(members=["worker"]) as team:
        team.send("worker", "scratch")
        await team.deliver(poller, allow_failures=True)
        assert (texts(team.unread("lead")), team.unread("worker")) == (["SCRATCH"], [])
        child = subprocess.run(["inboxd", "log"], capture_output=True, text=True, check=True)
        assert "SCRATCH" in child.stdout
    assert (box.flags(), box.entries("lead"), box.state.exists()) == ([False], [], False)
    assert (dict(os.environ), os.path.exists(team.root)) == (before, False)


async def test_a_handlers_exception_fails_the_test_with_its_traceback():
    poller = inboxd.Poller()
    poller.on_message("worker-1@demo")(lambda _: 1 / 0)
    with testing.scratch_team() as team:
        team.send("worker-1", "hi")
        with pytest.raises(AssertionError, match="division by zero"):
            await team.deliver(poller)


async def test_a_poller_that_is_simply_started_uses_the_scratch_team_too(box, demo):
    send("real")
    poller = inboxd.Poller()
    poller.on_message("worker@demo", mark_read=True, reply=True)(lambda event: event.text)
    with testing.scratch_team(members=["worker"]):
        async with poller.running():
            assert (await inboxd.aask("worker@demo", "scratch", sender="lead")).text == "scratch"
    assert box.flags() == [False]


def test_an_event_made_by_hand_can_be_answered_only_in_a_scratch_team(demo):
    with testing.scratch_team() as team:
        event = testing.make_event("done", type="shutdown_request", attempt=3)
        assert (event.payload["payload"], event.attempt) == ({"reason": "done"}, 3)
        inboxd.reply(event, approve=True)
        assert team.unread("lead")[0].approved is True
    with pytest.raises(inboxd.NotFoundError):
        inboxd.reply(testing.make_event("hi", to="worker@demo"), "ho")


@pytest.mark.parametrize("kind", ["async", "plain", "command"])
async def test_grace_bounds_the_way_out_and_uses_up_no_attempt(box, demo, kind):
    poller, never = inboxd.Poller(), threading.Event()
    options = {"name": "n", "mark_read": True}

    async def forever(_):
        await anyio.sleep_forever()

    if kind == "command":
        poller.add_hook("worker@demo", command=["sleep", "3600"], **options)
    else:
        poller.on_message("worker@demo", **options)(
            forever if kind == "async" else lambda _: never.wait()
        )
    send()
    try:
        async with poller.running(grace=0.1):
            while (await inboxd.astatus("worker@demo")).inboxes[0].state != "busy":
                await anyio.sleep(0.01)
    finally:
        never.set()
    again = box.json("watch", "worker@demo", "--name", "n", "--mark-read", "--once")
    assert [event["attempt"] for event in again] == [1]


def test_help_explains_every_argument_of_every_public_call():
    values = [getattr(module, name) for module in (inboxd, testing) for name in module.__all__]
    calls = [value for value in values if inspect.isfunction(value)]
    for owner in (inboxd.Poller, inboxd.Listener, testing.ScratchTeam):
        calls += (f for n, f in vars(owner).items() if inspect.isfunction(f) and n[0] != "_")
    for call in (*calls, inboxd.Poller.__init__):
        starred = [p.name for p in inspect.signature(call).parameters.values() if p.kind == 2]
        for name in {each.rstrip("=") for each in parameters(call)}.union(starred) - {"*"}:
            assert re.search(rf"`{name}`|^    {name}: \S", call.__doc__, re.M), (call, name)
