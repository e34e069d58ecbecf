"""The bridge gives up no mail when members, hosts, homes or the server's data move or go."""

import json
import os
import shutil
import sys

import pytest

import inboxd
from lab.machines import Machine
from lab.sandbox import INBOXD, wait_for
from support import entry, texts
from support.bridged import arrived, is_well, named, on_server, post, remote

_NO_PIPES = shutil.ignore_patterns("bells")


def queue(laptop, *wanted):
    """Send these, and wait until the server has them."""
    for text in wanted:
        post(laptop, text)
    wait_for(lambda: all(laptop.flags()))


def copies(machine):
    return list(machine.state.glob("in-transit/*"))


def unread(machine):
    return [each["text"] for each in machine.entries() if not each["read"]]


def test_mail_for_a_member_that_is_not_bridged_for_a_while_is_put_back(pair, server, laptop, hub):
    hub.process.stop()
    sent = [*map(str, range(250)), "long " * 20_000]
    laptop.put([entry(text) for text in sent])
    wait_for(lambda: all(laptop.flags()))
    other = hub.bridge(server.url, "worker@shop")
    named(hub, "set aside 251 messages for worker@demo")
    other.stop()
    assert "251 messages" in hub.run("doctor", code=1).stdout
    assert "251 messages" in hub.run("why", "an-id-from-the-laptop", code=3).stderr
    (hub.state / "set-aside/demo/worker/1.new").write_text("cut short by a kill")
    bridge = hub.bridge(server.url, "worker@demo")
    post(laptop, "new")
    assert texts(arrived(hub, 252)) == [*sent, "new"]
    assert not (hub.state / "set-aside/demo").exists()
    os.utime(slices := next(hub.state.glob("arriving/*")), (0, 0))
    bridge.logged("slices_dropped")
    assert not slices.exists()
    is_well(hub)


def test_mail_for_a_team_whose_folder_is_away_is_put_back(pair, laptop, hub):
    queue(laptop, "before")
    wait_for(lambda: inboxd.log(**hub.where))
    (hub.root / "demo").rename(hub.home / "away")
    queue(laptop, "meanwhile")
    named(hub, "set aside 1 message for worker@demo")
    (hub.home / "away").rename(hub.root / "demo")
    assert texts(arrived(hub, 2)) == ["before", "meanwhile"]
    assert texts(inboxd.read("worker@demo", **hub.where)) == ["before", "meanwhile"]


def test_what_a_lowered_limit_set_aside_is_put_back_once_it_is_raised(pair, server, laptop, hub):
    hub.process.stop()
    queue(laptop, long := "x" * 100_000)
    hub.config.write_text("max_inbox_bytes = 50000\nmax_text_bytes = 10")
    strict = hub.bridge(server.url, "worker@demo", "--config", hub.config)
    named(hub, "malformed or too large")
    wait_for(lambda: not copies(laptop))
    strict.stop()
    hub.bridge(server.url, "worker@demo")
    assert texts(arrived(hub, 1)) == [long]
    is_well(hub)


def test_what_waited_under_earlier_host_names_comes_first(pair, server, laptop, hub):
    hub.process.stop()
    queue(laptop, "a", "b")
    laptop.process.stop()  # so that it cannot send them again
    hub.bridge("127.0.0.1:1", "worker@demo", "--host", "second", wait=False).logged("fault")
    hub.processes[-1].stop()
    hub.bridge(server.url, "worker@demo", "--host", "third")
    assert texts(arrived(hub, 2)) == ["a", "b"]
    laptop.bridge(server.url, "lead@demo")
    post(laptop, "c")
    assert texts(arrived(hub, 3)) == ["a", "b", "c"]
    wait_for(lambda: not copies(laptop))
    assert server.report()["state"]["consumer_count"] == 2


def test_unread_mail_follows_a_member_there_and_back_and_can_be_answered(
    pair, box, server, laptop, hub
):
    spare = Machine(box, "spare")
    spare.process = None
    laptop.put([entry("dated"), {"from": "lead", "text": "undated"}])
    arrived(hub, 2)
    for old, new in ((hub, spare), (spare, hub), (hub, spare)):
        if new.process:
            new.process.stop()
        new.process = new.bridge(server.url, "worker@demo", "--force")
        wait_for(lambda n=new: n.inbox().exists() and unread(n) == ["dated", "undated"])
        wait_for(lambda o=old: not unread(o))
        inboxd.compact("worker@demo", **old.where)
    laptop.process.stop()
    laptop.bridge(server.url, "lead@demo", "worker@demo", "--force")  # where the mail began
    wait_for(lambda: unread(laptop) == ["dated", "undated"])
    first, _ = inboxd.read("worker@demo", **laptop.where)
    assert first.thread == inboxd.log("worker@demo", **laptop.where)[0].thread


def test_mail_for_a_machine_that_has_died_follows_its_member_once(pair, box, server, laptop, hub):
    hub.process.kill()
    queue(laptop, "a", "b")
    (spare := Machine(box, "spare")).bridge(server.url, "worker@demo", "--force")
    wait_for(lambda: remote(laptop) == {"worker": "spare"})
    post(laptop, "c")
    assert texts(arrived(spare, 3)) == ["a", "b", "c"]
    hub.bridge(server.url, "*@demo")  # it passes its own two on, which are repeats by now
    wait_for(lambda: hub.flags() == [True, True] and not copies(hub))
    assert texts(spare.entries()) == ["a", "b", "c"]


def test_what_is_confirmed_does_not_follow_a_move_after_a_restart(pair, box, server, laptop, hub):
    hub.process.stop()
    laptop.process.stop()
    laptop.put([entry("arrived"), entry("waiting")])
    bridge = laptop.bridge(server.url, "lead@demo")
    wait_for(lambda: all(laptop.flags()))

    async def confirm_one(js):
        label = json.loads((await js.get_msg("INBOXD", 1)).data.partition(b"\n")[0])
        await js.publish("inboxd.mail.laptop", f"receipt for {label['digest']}".encode())

    on_server(server, confirm_one)
    wait_for(lambda: server.report()["state"]["messages"] == 2)
    bridge.stop()
    (spare := Machine(box, "spare")).bridge(server.url, "worker@demo", "--force")
    laptop.bridge(server.url, "lead@demo")
    assert texts(arrived(spare, 1)) == ["waiting"]


@pytest.mark.parametrize("loss", ["wiped", "restored", "purged"])
def test_what_the_server_loses_is_sent_again(pair, box, server, laptop, hub, loss):
    queue(laptop, "delivered")
    arrived(hub, 1)
    hub.process.stop()
    queue(laptop, "a")
    if loss == "restored":
        server.process.stop()
        shutil.copytree(server.data, box.home / "backup")
        server.start()
    queue(laptop, "b", long := "c" * 100_000)
    if loss == "purged":
        on_server(server, lambda js: js.purge_stream("INBOXD"))
        laptop.process.logged("sent_again")
    else:
        laptop.process.kill()
        server.wipe()
        if loss == "restored":
            (box.home / "backup").rename(server.data)
        server.start()
        for _ in range(9 * (loss == "restored")):  # so that the lost numbers are used again
            on_server(server, lambda js: js.publish("inboxd.mail.other", b"x"))
        laptop.process = laptop.bridge(server.url, "lead@demo")
    post(laptop, "new")
    hub.bridge(server.url, "worker@demo")
    assert texts(arrived(hub, 5)) == ["delivered", "a", "b", long, "new"]
    wait_for(lambda: not copies(laptop))


def test_a_loss_that_cannot_be_made_good_and_a_long_wait_are_named(pair, server, laptop, hub):
    hub.process.stop()
    queue(laptop, "a")
    laptop.process.stop()
    (copy,) = copies(laptop)
    head = json.loads(copy.read_text().split("\n")[0])
    copy.write_text(json.dumps([*head[:-1], head[-1] - 4000]) + "\ndamaged")
    laptop.bridge(server.url, "lead@demo")
    named(laptop, overdue := "hub has not fetched 1 message for over an hour")
    assert overdue in inboxd.why(inboxd.log(**laptop.where)[0], **laptop.where).explanation
    on_server(server, lambda js: js.delete_stream("INBOXD"))
    named(laptop, "1 message for worker@demo may be lost")


@pytest.mark.parametrize("version", ["0.2", "0.3"])
def test_what_an_older_bridge_set_aside_or_left_on_the_server_arrives_whole(
    server, laptop, hub, released, version
):
    def old_bridge(machine, address):
        return released(version, machine, address, server.url)

    sender, receiver = old_bridge(laptop, "lead@demo"), old_bridge(hub, "worker@demo")
    wait_for(lambda: remote(laptop) and remote(hub))
    receiver.stop()
    sent = ["aside", "a" * 600_000, "waiting", "b" * 600_000]
    laptop.put([entry(text) for text in sent[:2]])
    wait_for(lambda: all(laptop.flags()))
    receiver = old_bridge(hub, "worker@shop")
    wait_for(lambda: receiver.logs("set_aside") and not server.report()["state"]["messages"])
    receiver.stop()
    receiver = old_bridge(hub, "worker@demo")
    receiver.stop()
    laptop.put([*laptop.entries(), *map(entry, sent[2:])])
    wait_for(lambda: all(laptop.flags()))
    sender.stop()
    hub.bridge(server.url, "worker@demo")
    laptop.bridge(server.url, "lead@demo")
    post(laptop, "new")
    assert texts(arrived(hub, 5)) == [*sent, "new"]
    is_well(laptop, hub)


def test_a_copied_home_takes_no_mail_from_its_original(pair, box, server, laptop, hub):
    twin = Machine(box, "twin")
    shutil.copytree(hub.state, twin.state, ignore=_NO_PIPES)
    shutil.copytree(hub.root, twin.root)
    said = twin.run("bridge", "worker@demo", "--url", server.url, "--host", "hub", code=1).stderr
    assert "runs a copy of this state folder" in said
    twin.bridge(server.url, "other@demo")
    wait_for(lambda: remote(laptop) == {"worker": "hub", "other": "twin"})
    post(laptop, "for the original")
    post(laptop, "for the copy", "other@demo")
    assert texts(arrived(hub, 1) + arrived(twin, 1, "other")) == [
        "for the original",
        "for the copy",
    ]


def test_a_copy_returns_what_it_took_while_its_original_slept(pair, box, server, laptop, hub):
    hub.process.stop()
    shutil.copytree(hub.state, (twin := Machine(box, "twin")).state, ignore=_NO_PIPES)
    shutil.copytree(hub.root, twin.root)
    queue(laptop, "for the original")
    twin.bridge(server.url, "other@demo")
    named(twin, "set aside 1 message for worker@demo")
    hub.bridge(server.url, "worker@demo")
    assert texts(arrived(hub, 1)) == ["for the original"]
    is_well(laptop, hub, twin)


def test_the_state_folder_may_be_removed_or_damaged_under_it(pair, server, laptop, hub):
    def remove(machine):
        machine.state.rename(machine.home / "gone")

    def damage(machine):
        for name in ("bridge.json", "bridge-past.json", "remotes.json"):
            (machine.state / name).write_text("[ damaged")

    def remove_the_journal(machine):
        for path in machine.state.glob("journal.sqlite3*"):
            path.unlink()

    for count, harm in enumerate((remove, damage, remove_the_journal), 1):
        wait_for(lambda: not copies(laptop) + copies(hub))
        for machine in (laptop, hub):
            harm(machine)
        post(laptop, str(count))
        post(hub, str(count), "lead@demo", "worker")
        assert texts(arrived(hub, count)) == texts(arrived(laptop, count, "lead"))
        wait_for(lambda: remote(laptop) and remote(hub))
        is_well(laptop, hub)
    assert "running already" in hub.run("bridge", "x@demo", "--url", server.url, code=1).stderr
    assert hub.process.stop() == 0
    hub.bridge(server.url, "worker@demo")  # with no --force
    assert texts(hub.entries()) == ["1", "2", "3"]


_FULL_DISK = """
import os, subprocess, sys, time
from contextlib import suppress
def until(condition):
    while not condition():
        time.sleep(0.1)
state = os.environ["INBOXD_STATE_DIR"]
os.makedirs(state)
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m,mode=700", "none", state], check=True)
bridge = subprocess.Popen(["setpriv", "--pdeathsig", "KILL", *sys.argv[1:]])
until(lambda: os.path.exists("fill"))
with suppress(OSError), open(f"{state}/filler", "wb", buffering=0) as filler:
    while filler.write(bytes(4096)):
        pass
print("full")
until(lambda: os.path.exists("free"))
os.unlink(f"{state}/filler")
bridge.wait()
"""


def test_a_full_disk_stalls_mail_both_ways_and_loses_none(server, laptop, hub, namespaces):
    laptop.bridge(server.url, "lead@demo")
    argv = INBOXD, "bridge", "worker@demo", "--url", server.url, "--host", "hub"
    process = hub.spawn(*namespaces, sys.executable, "-u", "-c", _FULL_DISK, *argv)
    wait_for(lambda: remote(laptop) and hub.inbox("lead").exists())
    queue(laptop, "before")
    arrived(hub, 1)
    (hub.home / "fill").touch()
    wait_for(process.stdout.read_text)
    hub.put([entry("out", "worker")], "lead")
    queue(laptop, "short", long := "x" * 100_000, "last")
    wait_for(lambda: "waits in the stream" in str(process.logs("fault")))
    (hub.home / "free").touch()
    assert texts(arrived(hub, 4)) == ["before", "short", long, "last"]
    assert texts(arrived(laptop, 1, "lead")) == ["out"]


@pytest.mark.parametrize("theirs", ["worker@demo", "*@*"])
def test_a_sender_that_is_not_announced_gets_its_answer(server, laptop, hub, theirs):
    inboxd.create_team("demo", "lead", **laptop.where)
    inboxd.create_team("shop", "alice", **laptop.where)
    inboxd.create_team("demo", "worker", ["sam"] * (theirs != "*@*"), **hub.where)
    laptop.bridge(server.url, "lead@demo", wait=False)
    hub.bridge(server.url, theirs)
    wait_for(lambda: "worker" in remote(laptop))
    hub.start("watch", "worker@demo", "--mark-read", "--input", "text", "--reply", "--exec", "cat")
    for sender in ("visitor", "alice@shop", "sam", "visitor"):
        answer = inboxd.ask("worker@demo", sender, sender=sender, timeout=30, **laptop.where)
        assert (answer.text, answer.sender_address) == (sender, "worker@demo")
        assert answer.address in (sender, f"{sender}@demo")
    post(hub, "plain", "visitor@demo", "worker")
    assert arrived(laptop, 3, "visitor")[-1]["text"] == "plain"
    # The hub's own user of that name keeps the answers to what he asks there.
    inboxd.reply(post(hub, "local", sender="sam"), "stays", **hub.where)
    inboxd.ask("worker@demo", "last", sender="sam", timeout=30, **laptop.where)
    assert texts(laptop.entries("sam")) == ["sam", "last"]
    assert remote(laptop) == {"worker": "hub"}


def test_only_mail_that_does_not_go_back_to_a_visitor_is_warned_of(pair, laptop, hub):
    post(laptop, "ping", sender="visitor")
    own_id = arrived(hub, 1)[0]["msg_id"]
    hub.process.stop()
    answered = hub.run("reply", own_id, "pong")
    assert answered.stderr == hub.run("send", "visitor@demo", "too", "--as", "worker").stderr == ""
    assert "never joined" not in hub.run("why", answered.stdout.strip()).stdout
    assert "never joined" in hub.run("send", "visitor@demo", "stays", "--as", "other").stderr


def test_ask_says_why_no_answer_can_come(server, laptop, hub):
    def failure(sender):
        with pytest.raises(inboxd.TimedOutError) as caught:
            inboxd.ask("worker@demo", "ping", sender=sender, timeout=1, **laptop.where)
        return str(caught.value)

    hub.bridge(server.url, "worker@demo", "other@demo")
    bridge = laptop.bridge(server.url, "lead@demo")
    wait_for(lambda: len(remote(laptop)) == 2)
    assert "other@demo lives on the machine hub" in failure("other")
    bridge.stop()
    assert "the bridge is not running" in failure("lead")


def test_a_sender_with_an_odd_name_or_team_holds_up_no_mail(pair, laptop, hub):
    (hub.root / "taken").write_text("not a team")
    senders = [("*", None), ("a[b]", "c[d]"), ("x", "*"), ("x", "taken"), ("y z", "my team")]
    senders += [("x", "../up"), ("x", 7), (None, "shop"), ("x@y", "shop")]
    laptop.put([entry(str(n), name) | {"from_team": t} for n, (name, t) in enumerate(senders)])
    assert texts(arrived(hub, len(senders))) == [*map(str, range(len(senders)))]
    assert not (hub.root / "*").exists()
    question = post(laptop, "ping", sender="visitor")
    arrived(hub, len(senders) + 1)
    inboxd.reply(inboxd.read("worker@demo", **hub.where)[-1], "pong", **hub.where)
    assert arrived(laptop, 1, "visitor")[0]["reply_to_msg_id"] == question.extra["msg_id"]
    assert not hub.process.logs("fault") + laptop.process.logs("fault")


@pytest.mark.parametrize("obstacle", ["stopped", "full", "too long"])
def test_an_answer_to_a_visitor_that_cannot_leave_is_named(pair, server, laptop, hub, obstacle):
    def limit(most):
        async def work(js):
            await js.update_stream((await js.stream_info("INBOXD")).config, max_msgs=most)
            if most > 0:
                await js.publish("inboxd.mail.other", b"x")

        on_server(server, work)

    if obstacle == "too long":
        laptop.process.stop()
        laptop.config.write_text("max_text_bytes = 10")
        strict = laptop.bridge(server.url, "lead@demo", "--config", laptop.config)
    post(laptop, "ping", sender="visitor")
    arrived(hub, 1)
    wait_for(lambda: not copies(laptop) and not server.report()["state"]["messages"])
    if obstacle == "stopped":
        hub.process.stop()
    elif obstacle == "full":
        limit(1)
    (question,) = inboxd.read("worker@demo", **hub.where)
    inboxd.reply(question, "a long answer", **hub.where)
    cause = {"stopped": "is not running", "full": "has not taken it", "too long": "too large"}
    named(machine := laptop if obstacle == "too long" else hub, cause[obstacle])
    machine.run("doctor", code=1)
    if obstacle == "stopped":
        hub.bridge(server.url, "worker@demo")
    elif obstacle == "full":
        limit(-1)
    else:
        strict.stop()
        laptop.bridge(server.url, "lead@demo")
    assert texts(arrived(laptop, 1, "visitor")) == ["a long answer"]
    inboxd.read("visitor@demo", **laptop.where)
    is_well(laptop, hub)
