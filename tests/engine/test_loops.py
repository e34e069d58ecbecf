"""Handlers that feed each other, or themselves."""

import uuid

import anyio
import pytest

import inboxd
from lab.sandbox import wait_for, whole_lines
from support import entry, running, send, texts, waiting, watching


def test_a_reply_to_oneself_is_written_already_read(box, demo):
    hook = 'inboxd reply "$INBOXD_ID" "On it"'
    daemon = box.start("watch", "worker@demo", "--mark-read", "--exec", hook)
    send("note to self", sender="worker")
    daemon.logged("delivered")
    send("end")
    wait_for(lambda: box.entries("lead") and all(box.flags()))
    assert texts(box.entries()) == ["note to self", "On it", "end"]
    assert len(daemon.logs("delivered")) == 2


def answer(event):
    inboxd.reply(event, "again")


def pass_on(event):
    following = {"lead": "worker", "worker": "other", "other": "lead"}[event.member]
    send("again", f"{following}@demo", event.member)


def tell_all(event):
    send("again", "*@demo", event.member)


@pytest.mark.parametrize(("handler", "most"), [(answer, 14), (pass_on, 21), (tell_all, 40)])
def test_a_loop_of_any_shape_is_slowed_with_one_warning(demo, logs, handler, most):
    poller, handled, watched = inboxd.Poller(), [], []
    for member in demo.members:
        subscribe = poller.on_message(f"{member}@demo", name=member, mark_read=True, rate_limit=5)
        subscribe(lambda event: (handled.append(event), handler(event)))
    poller.on_message(name="silent", rate_limit=1)(watched.append)
    with running(poller):
        send()
        wait_for(lambda: logs("rate_limited"))
        wait_for(lambda: len(watched) == len(inboxd.log(limit=0)))
        assert "slowed as part of a loop" in wait_for(
            lambda: "".join(
                each.explanation
                for event in inboxd.read("*@demo", peek=True)
                for each in inboxd.why(event).deliveries
                if "slowed" in each.explanation
            )
        )
    assert 6 <= len(handled) <= most
    assert [line["subscription"] != "silent" for line in logs("rate_limited")] == [True]


def test_a_command_that_feeds_itself_is_slowed_and_goes_on(box, demo):
    hook = "echo >> rounds; inboxd send lead@demo seen --as monitor"
    daemon = box.start("watch", "--rate-limit", "8", "--exec", hook)
    send()
    daemon.logged("rate_limited")
    so_far = len(whole_lines(box.home / "rounds"))
    wait_for(lambda: len(whole_lines(box.home / "rounds")) > so_far)
    assert (len(daemon.logs("rate_limited")), daemon.logs("delivery_failed")) == (1, [])
    assert [each["hops"] for each in box.entries("lead")][:3] == [1, 2, 3]


def test_a_loop_with_a_program_that_passes_no_hops_on_is_slowed(box, demo, logs):
    theirs = []
    with watching(handler=answer, rate_limit=3):
        while not logs("rate_limited"):
            theirs.append(entry(msg_id=str(uuid.uuid4()), msgV=1))
            box.put(theirs)
            wait_for(lambda: len(box.entries("lead")) == len(theirs) or logs("rate_limited"))
    assert 4 <= len(theirs) <= 7


def test_a_backlog_a_pipeline_and_steady_tasks_are_left_alone(box, demo, logs):
    box.put([entry(str(number)) for number in range(30)])
    with (
        watching(handler=pass_on, mark_read=True, rate_limit=1),
        watching("other@demo", pass_on, mark_read=True, rate_limit=1),
    ):
        for count in range(30, 40):
            wait_for(lambda count=count: len(box.entries("lead")) == count)
            send()
    assert logs("rate_limited") == []


def test_max_hops_ends_a_loop_with_a_dead_delivery(demo, logs):
    with watching("*@demo", answer, mark_read=True, max_hops=3) as seen:
        send()
        wait_for(lambda: waiting() == (0, 1))
    assert [event.extra.get("hops", 0) for event in seen] == [0, 1, 2, 3]
    assert "max_hops is 3" in logs("delivery_dead")[0]["cause"]


@pytest.mark.parametrize(
    "odd",
    [None, -5, "7", 1e300, 10**30, True, ["x"], "a\0b", "x" * 300_000],
    ids=lambda odd: repr(odd)[:9],
)
def test_odd_hops_and_threads_from_other_programs_stop_nothing(box, demo, odd):
    box.put([entry(hops=odd, thread=odd, msg_id=odd)])
    box.run("watch", "worker@demo", "--once", "--attempts", 1, "--exec", "inboxd send lead ok")
    assert box.entries("lead")[0]["hops"] >= 1


@pytest.mark.anyio
async def test_a_listener_that_feeds_itself_is_slowed_and_keeps_its_order(box, demo, logs):
    first, seen = send("0"), []
    async with inboxd.listen("worker@demo", rate_limit=3) as inbox:
        with anyio.move_on_after(60) as scope:

            async def stop_when_slowed():
                await anyio.to_thread.run_sync(wait_for, lambda: logs("rate_limited"))
                scope.cancel()

            async with anyio.create_task_group() as group:
                group.start_soon(stop_when_slowed)
                async for event in inbox:
                    seen.append(event)
                    await inboxd.asend("worker@demo", str(len(seen)), sender="lead")
                    await inbox.ack(event)
    assert [event.extra.get("hops", 0) for event in seen] == [0, 1, 2, 3]
    assert seen[-1].extra["thread"] == first.extra["msg_id"]
    assert "thread" not in send("after the block").extra


@pytest.mark.anyio
async def test_a_listener_is_spared_mail_past_max_hops(box, demo):
    box.put([entry("far", hops=4), entry("near", hops=3)])
    async with inboxd.listen("worker@demo", max_hops=3) as inbox:
        assert (await anext(inbox)).text == "near"
        assert waiting() == (1, 1)
