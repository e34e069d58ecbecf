"""The bridge between two homes, through a real nats-server on loopback."""

import json
import re
import shutil
import signal

import pytest

import inboxd
from inboxd.bridge import envelope, stream
from inboxd.values.address import Address
from lab import crossing, soak
from lab.machines import Machine
from lab.sandbox import wait_for
from support import claude_team, entry, texts
from support.bridged import arrived, on_server, post, remote

pytestmark = pytest.mark.usefixtures("nats_server")


def publish(server, *messages):
    async def work(js):
        for data in messages:
            await js.publish("inboxd.mail.hub", data)

    on_server(server, work)


def packed(value, member="worker", team="demo", most=1 << 18):
    body, end, messages = envelope.body_of(value), 0, []
    label = envelope.label_for(Address(member, team), body, "laptop", "v")
    while end < len(body):
        data, end = envelope.pack(label, body, end, most)
        messages.append(data)
    return messages


@pytest.mark.parametrize("has_own_id", [True, False])
def test_why_leads_from_one_machine_to_the_other(pair, server, laptop, hub, has_own_id):
    hub.process.kill()
    wait_for(lambda: inboxd.doctor(**hub.where))
    assert [each.problem[:25] for each in inboxd.doctor(**hub.where)] == [
        "The bridge is not running"
    ]
    assert "the bridge is not running" in hub.run("why", "Msg-A", code=3).stderr
    laptop.put([entry(msg_id="Msg-A") if has_own_id else entry()])
    wait_for(lambda: all(laptop.flags()))
    told = inboxd.why(inboxd.log(**laptop.where)[0], **laptop.where).explanation
    assert "the server took it, for the machine hub, last heard from" in told
    hub.bridge(server.url, "worker@demo")
    arrived(hub, 1)
    (name,) = re.findall(r"There, `inboxd why (\S+)`", told)
    assert hub.json("why", name)[0]["state"] == "unread"
    hub.run("reply", name, "found")
    assert texts(arrived(laptop, 1, "lead")) == ["found"]
    assert inboxd.doctor(**hub.where) == []


def test_a_bridge_with_no_peer_says_what_it_waits_for(server, laptop, hub):
    laptop.bridge(server.url, "lead@demo")
    said = hub.bridge(server.url, "worker@dmeo").logged("waiting")
    assert said["cause"] == "no other machine has the team 'dmeo' yet; did you mean 'demo'?"
    (row,) = wait_for(lambda: inboxd.status(**hub.where).subscriptions)
    assert (row.name, row.inboxes) == ("bridge", ())


def test_a_bridge_warns_of_a_new_member_whose_name_looks_mistyped(server, laptop, hub):
    inboxd.create_team("demo", "lead", **laptop.where)
    hub.bridge(server.url, "worker@demo")
    said = laptop.bridge(server.url, "laed@demo").logged("member_added")
    assert said["cause"] == "laed@demo is new here; did you mean 'lead'?"


def test_check_names_what_would_run_beside_the_hooks(box):
    box.config.write_text('metrics = 9464\n[bridge]\nmembers = "a@b"\nurl = "u:s3cret@10.1.2.3"')
    assert box.run("run", "--check", "--config", box.config).stdout.splitlines()[1:] == [
        "  the bridge for a@b, through 10.1.2.3:4222, if that has TLS and requires a login",
        "  metrics on 127.0.0.1:9464",
    ]


def test_questions_requests_broadcasts_and_threads_cross(pair, laptop, hub):
    line = "case $INBOXD_TYPE in message) tr a-z A-Z;; *) inboxd reply $INBOXD_ID --approve;; esac"
    hub.start("watch", "worker@demo", "--mark-read", "--input", "text", "--reply", "--exec", line)
    answer = inboxd.ask("worker@demo", "ping", sender="lead", timeout=40, **laptop.where)
    assert texts(inboxd.log(thread=answer, **laptop.where)) == ["ping", "PING"]
    laptop.run("ask", "worker@demo", "--as", "lead", "--type", "shutdown_request")
    assert [each.state for each in inboxd.requests(all=True, **laptop.where)] == [
        "answered",
        "approved",
    ]
    post(hub, "to all", "*@demo", "worker")
    assert arrived(laptop, 3, "lead")[-1]["text"] == "to all"
    wait_for(lambda: all(laptop.flags()))
    assert inboxd.show_team("demo", **hub.where).leader == "lead"
    assert "on hub, seen" in laptop.run("team", "show", "demo").stdout
    assert "on hub, seen" in laptop.run("status").stdout
    assert [row.host for row in inboxd.status(**hub.where).inboxes] == ["laptop", None]
    assert inboxd.doctor(**laptop.where) == inboxd.doctor(**hub.where) == []


def test_an_entry_keeps_its_keys_and_twins_without_an_id_both_cross(pair, laptop, hub):
    odd = {"from": 7, "content": "cut \ud83d", "timestamp": 1.5, "id": 1, "color": {"a": [None]}}
    laptop.put([odd, {"text": "twin"}])
    first, twin = arrived(hub, 2)
    assert first == odd | {"read": False} and twin["msg_id"]
    wait_for(lambda: laptop.flags() == [True, True])
    inboxd.compact("worker@demo", **laptop.where)
    laptop.put([{"text": "twin"}])
    assert arrived(hub, 3)[2]["msg_id"] != twin["msg_id"]


def test_the_longest_text_crosses_in_its_place(pair, laptop, hub):
    longest = "\x01日本" * ((8 << 20) // 7)
    for text in ("before", longest, "after"):
        post(laptop, text)
    wait_for(lambda: b"after" in hub.inbox().read_bytes()[-300:], 100, 0.2)
    assert texts(hub.entries()) == ["before", longest, "after"]


def test_a_text_over_the_far_limit_dies_here_and_stops_no_other(server, laptop, hub):
    hub.config.write_text("max_text_bytes = 10")
    hub.bridge(server.url, "worker@demo", "--config", hub.config)
    laptop.bridge(server.url, "lead@demo")
    wait_for(lambda: remote(laptop))
    long = post(laptop, "x" * 11)
    post(laptop, "short")
    assert texts(arrived(hub, 1)) == ["short"]
    (delivery,) = inboxd.why(long, **laptop.where).deliveries
    assert delivery.state == "dead" and "hub would refuse it" in delivery.attempts[-1].output


def test_odd_names_reach_their_own_inbox_and_no_other(server, laptop, hub):
    team, names = "é 队.*", ["日本語", "a.b", "a*", "a b", " a", ">", "[a]", "x@y"]
    for name in names:
        hub.put([], name, team)
    for name in ("ab", "a"):
        laptop.put([entry("stays")], name, team)
    laptop.bridge(server.url, "*@*")
    hub.bridge(server.url, "*@*")
    wait_for(lambda: set(remote(laptop, team)) == set(names))
    for name in names:
        laptop.put([entry(name)], name, team)
    for name in names:
        assert texts(arrived(hub, 1, name, team)) == [name]
    assert laptop.flags("ab", team) + laptop.flags("a", team) == [False, False]


def test_mail_waits_unread_while_the_server_is_away_even_across_a_restart(
    pair, server, laptop, hub
):
    laptop.process.stop()
    server.process.kill()
    event = post(laptop)
    laptop.bridge(server.url, "lead@demo", wait=False)

    def story():
        return inboxd.why(event, **laptop.where).deliveries[0]

    wait_for(lambda: "using up no attempts: the NATS server at" in story().explanation)
    for machine in (laptop, hub):  # the hub has no mail waiting
        wait_for(lambda m=machine: "is away" in "".join(inboxd.status(**m.where).errors))
        wait_for(
            lambda m=machine: "is away" in "".join(f.problem for f in inboxd.doctor(**m.where))
        )
    assert laptop.flags() == [False]
    server.start()
    assert texts(arrived(hub, 1)) == ["hello"]
    wait_for(lambda: laptop.flags() == [True])
    assert [attempt.number for attempt in story().attempts] == [1]
    wait_for(lambda: not inboxd.status(**laptop.where).errors + inboxd.status(**hub.where).errors)


def test_each_side_may_sleep_and_a_full_stream_drops_nothing(pair, server, laptop, hub):
    async def shrink(js):
        await js.update_stream((await js.stream_info("INBOXD")).config, max_msgs=3)

    hub.process.stop()
    on_server(server, shrink)
    for number in range(5):
        last = post(laptop, str(number))
        wait_for(lambda n=number: n > 2 or all(laptop.flags()))
    wait_for(lambda: "maximum messages" in "".join(inboxd.status(**laptop.where).errors))
    assert inboxd.why(last, **laptop.where).state == "unread"
    laptop.process.stop()
    hub.bridge(server.url, "worker@demo")
    assert texts(arrived(hub, 3)) == ["0", "1", "2"]
    laptop.bridge(server.url, "lead@demo")
    assert texts(arrived(hub, 5)) == ["0", "1", "2", "3", "4"]


def test_a_repeat_is_dropped_after_its_entry_was_pruned(pair, server, hub):
    messages = packed(entry("once", msg_id="1"))
    publish(server, *messages)
    arrived(hub, 1)
    hub.put([])
    publish(server, *messages, *packed(entry("next", msg_id="2")))
    assert texts(arrived(hub, 1)) == ["next"]


def test_an_inbox_that_cannot_be_written_holds_up_no_other_and_keeps_its_order(server, laptop, hub):
    hub.bridge(server.url, "worker@demo", "other@demo")
    laptop.bridge(server.url, "lead@demo")
    wait_for(lambda: len(remote(laptop)) == 2 and remote(hub))
    hub.put(b"[ damaged", age=60)
    for text in "abc":
        post(laptop, text)
    post(laptop, "goes on", "other@demo")
    arrived(hub, 1, "other")
    wait_for(lambda: "waits in the stream" in "".join(inboxd.status(**hub.where).errors))
    hub.put([])
    post(laptop, "d")
    assert texts(arrived(hub, 4)) == list("abcd")


def test_what_is_not_good_mail_is_set_aside_and_stops_nothing(pair, server, laptop, hub):
    good = entry("secret words", msg_id="1")
    bad = [
        b"",
        b"\xff\n",
        b"[" * 5000,
        packed(good)[0][:-1] + b" ",
        packed(good)[0].replace(b'"size": ', b'"size": 9999999999'),
        packed(good)[0].replace(b'"start": 0', b'"start": "0"'),
        *packed(good, member="../worker"),
        *packed(good, team="../demo"),
        *packed(good, member="lead"),
        *packed(good, member="stranger"),
        *packed(good, team="elsewhere"),
        *packed(["no entry"]),
        *packed(entry("no id")),
        *packed(good | {"text": None}),
        *packed(good | {"deep": json.loads("[" * 200 + "]" * 200)}),
    ]
    publish(server, *bad, *packed(good | {"text": "x" * (8 << 20) + "x"}))
    on_server(
        server, lambda js: js.publish("$KV.inboxd-hosts.evil", b'{"claims": [["..", "..", 0]]}')
    )
    post(laptop)
    assert texts(arrived(hub, 1)) == ["hello"]
    assert len(hub.process.logs("set_aside")) == len(bad) + 1
    assert sum(each.is_file() for each in (hub.state / "set-aside").rglob("*")) == len(bad) + 1
    assert {each.kind for each in inboxd.doctor(**hub.where)} == {"set_aside"}
    hub.process.logged("announcement_ignored")
    assert "secret words" not in hub.process.stderr.read_text()
    assert [team.name for team in inboxd.list_teams(**hub.where)] == ["demo"]
    assert hub.entries("lead") == []
    wait_for(lambda: server.report()["state"]["messages"] == 0)


def test_a_bot_joins_claude_codes_teams_as_they_come_and_go(server, laptop, hub):
    laptop.bridge(server.url, "*@session-*")
    bridge = hub.bridge(server.url, "pybot@*")
    for name in ("session-1", "session-2"):
        claude_team(laptop, name)
        wait_for(lambda name=name: remote(laptop, name) == {"pybot": "hub"})
        assert "pybot" in inboxd.show_team(name, **laptop.where).members
        post(laptop, "task", f"pybot@{name}", "team-lead")
        arrived(hub, 1, "pybot", name)
        sent = post(hub, "why?", f"alice@{name}", "pybot", type="shutdown_request")
        assert sent.payload["type"] == "shutdown_request"  # Claude Code's dialect
        arrived(laptop, 1, "alice", name)
        inboxd.delete_team(name, force=True, **laptop.where)
        (task,) = inboxd.read(f"pybot@{name}", peek=True, **hub.where)
        inboxd.reply(task, "too late", **hub.where)
        wait_for(lambda name=name: "too late" in texts(inboxd.log(f"*@{name}", **laptop.where)))
        inboxd.ack(task, **hub.where)
        wait_for(lambda: not inboxd.list_teams(**hub.where))
    assert inboxd.list_teams(**laptop.where) == [] and bridge.logged("team_removed", 2)
    wait_for(lambda: sum(each["state"]["consumer_count"] for each in server.report()["all"]) == 2)
    assert [
        each["state"]["messages"] for each in server.report()["all"] if each["name"] != "INBOXD"
    ] == [2]


def test_a_deleted_team_stays_deleted_and_its_last_mail_still_leaves(pair, server, laptop, hub):
    server.process.kill()
    last = post(laptop, "last words")
    wait_for(lambda: "is held" in inboxd.why(last, **laptop.where).deliveries[0].explanation)
    inboxd.delete_team("demo", force=True, **laptop.where)
    server.start()
    assert texts(arrived(hub, 1)) == ["last words"]
    laptop.process.kill()
    laptop.bridge(server.url, "lead@demo")
    post(hub, "anyone?", "lead@demo", "worker")
    wait_for(lambda: "anyone?" in texts(inboxd.log(**laptop.where)))
    assert inboxd.list_teams(**laptop.where) == []


def test_a_team_stays_deleted_though_the_other_machine_makes_its_copy_later(server, laptop, hub):
    hub.bridge(server.url, "worker@demo").stop()  # it has announced its member, and no team
    inboxd.create_team("demo", "lead", **laptop.where)
    bridge = laptop.bridge(server.url, "lead@demo")
    wait_for(lambda: remote(laptop))
    bridge.kill()
    inboxd.delete_team("demo", **laptop.where)
    hub.bridge(server.url, "worker@demo")
    laptop.bridge(server.url, "lead@demo")
    post(hub, "anyone?", "lead@demo", "worker")
    wait_for(lambda: "anyone?" in texts(inboxd.log(**laptop.where)))
    assert inboxd.list_teams(**laptop.where) == []
    # Once it has gone from every machine, a team of that name is a new one.
    inboxd.delete_team("demo", force=True, **hub.where)
    wait_for(lambda: not json.loads((laptop.state / "bridge.json").read_text())["ended"])
    inboxd.create_team("demo", "worker", **hub.where)
    wait_for(lambda: remote(laptop) == {"worker": "hub"})


def test_a_mirror_outlasts_a_new_host_name_and_an_empty_server_and_a_copy_is_left_alone(
    box, server, laptop, hub
):
    inboxd.create_team("demo", "lead", **laptop.where)
    first, bridge = laptop.bridge(server.url, "lead@demo"), hub.bridge(server.url, "pybot@*")
    wait_for(lambda: remote(hub) == {"lead": "laptop"})
    shutil.copytree(hub.root / "demo", hub.home / "copy")
    (hub.home / "copy").rename(hub.root / "copy")
    first.stop()
    second = laptop.bridge(server.url, "lead@demo", "--host", "renamed")
    wait_for(lambda: remote(hub) == {"lead": "renamed"})
    second.stop()
    server.wipe()
    readies = len(bridge.logs("bridge_ready"))
    server.start()
    bridge.logged("bridge_ready", readies + 1)
    post(hub, "kept for it", "lead@demo", "pybot")
    wait_for(lambda: hub.flags("lead") == [True])
    assert (bridge.logs("team_removed"), (hub.root / "copy").exists()) == ([], True)


def test_mail_on_its_way_follows_a_member_that_a_name_takes_from_a_glob(box, server, laptop, hub):
    third = Machine(box, "third")
    inboxd.create_team("demo", "lead", ["worker"], **laptop.where)
    laptop.bridge(server.url, "*@demo").stop()
    third.bridge(server.url, "visitor@demo")
    wait_for(lambda: remote(third).get("worker") == "laptop")
    post(third, sender="visitor")
    wait_for(lambda: third.flags() == [True])
    hub.bridge(server.url, "worker@demo")
    laptop.bridge(server.url, "*@demo")
    assert texts(arrived(hub, 1)) == ["hello"]


def test_a_team_that_is_made_anew_gets_its_remote_members_again(pair, server, laptop, hub):
    laptop.process.stop()
    inboxd.delete_team("demo", **laptop.where)
    inboxd.create_team("demo", "lead", **laptop.where)
    laptop.bridge(server.url, "lead@demo")
    post(laptop)
    assert texts(arrived(hub, 1)) == ["hello"]


def test_a_newcomer_under_a_glob_gets_its_answer(server, laptop, hub):
    inboxd.create_team("demo", "lead", ["worker"], **laptop.where)
    laptop.bridge(server.url, "*@demo")
    hub.bridge(server.url, "worker@demo")
    wait_for(lambda: remote(laptop) == {"worker": "hub"})  # a name beats a glob
    hub.start("watch", "worker@demo", "--mark-read", "--reply", "--exec", "echo pong")
    post(laptop, sender="visitor")
    assert texts(arrived(laptop, 1, "visitor")) == ["pong"]


def test_a_name_that_is_held_needs_force_and_then_mail_follows_it(pair, box, server, laptop, hub):
    spare = Machine(box, "spare")
    for arguments, cause in (
        (["worker@*", "--host", "spare"], "worker@* lives on hub"),
        (["other@demo", "--host", "hub"], "another machine is called hub"),
    ):
        assert cause in spare.run("bridge", "--url", server.url, *arguments, code=1).stderr
    assert "running already" in hub.run("bridge", "x@demo", "--url", server.url, code=1).stderr
    spare.bridge(server.url, "worker@demo", "--force")
    wait_for(lambda: remote(laptop) == {"worker": "spare"})
    wait_for(lambda: "spare has taken worker@demo" in "".join(inboxd.status(**hub.where).errors))
    post(laptop)
    assert (texts(arrived(spare, 1)), hub.entries()) == (["hello"], [])


def test_every_announcement_is_read_though_nats_py_marks_the_end_too_soon(pair, server):
    async def hosts(js):
        bucket = await js.key_value(stream.BUCKET)
        watchall = bucket.watchall

        async def with_the_mark_first(**options):
            watcher = await watchall(**options)
            watcher._updates._queue.appendleft(None)
            return watcher

        bucket.watchall = with_the_mark_first
        return {each.key for each in await stream.entries_in(bucket, 30)}

    assert on_server(server, hosts) == {"laptop", "hub"}


def test_it_runs_in_the_service_and_a_reload_changes_it(server, laptop, hub):
    def configure(*members):
        table = f'[bridge]\nmembers = {json.dumps(members)}\nhost = "hub"\n' if members else ""
        hub.config.write_text(table)

    configure("worker@demo")
    service = hub.start("run", "--config", hub.config, env={"INBOXD_NATS_URL": server.url})
    laptop.bridge(server.url, "lead@demo")
    wait_for(lambda: remote(laptop) == {"worker": "hub"})
    configure("other@demo")
    service.send_signal(signal.SIGHUP)
    wait_for(lambda: remote(laptop) == {"other": "hub"})
    assert "worker" not in inboxd.show_team("demo", **laptop.where).members
    post(laptop, to="other@demo")
    arrived(hub, 1, "other")
    configure()
    service.send_signal(signal.SIGHUP)
    service.logged("reloaded", 2)
    assert [each.running for each in inboxd.status(**hub.where).subscriptions] == [False]
    assert service.stop() == 0


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ('members = ["a@b"]', "url: name the NATS server"),
        ('url = "nats://h"', "members: name those"),
        ('members = ["a@b"]\nurl = "http://u:s3cret@h"', "write nats://"),
        ('members = ["a@b"]\nurl = "nats://u:s3/cret@h"', "write nats://"),
        ('members = ["a@b"]\nurl = "h"\nreplica = 3', "did you mean 'replicas'"),
        ('members = ["a@b"]\nurl = "h"\ncredentials = "s3cret"', "credentials: it is not the path"),
        ('members = ["a@b"]\nurl = "h"\nsweep = 1', "must come before"),
        ('members = ["a@b"]\nurl = "ws://u:s3cret@h"', "write nats://"),
        ('members = ["a@b"]\nurl = "tls://10.1.2.3"', "no login is given for 10.1.2.3:4222"),
        ('members = ["a@b"]\nurl = "h"\ntrusted_network = "maybe"', "neither true nor false"),
    ],
)
def test_a_bad_table_is_a_config_error(box, table, cause):
    box.config.write_text(f"[bridge]\n{table}")
    said = box.run("run", "--check", "--config", box.config, code=78).stderr
    assert cause in said and "s3" not in said
    assert cause in inboxd.doctor(config=box.config)[0].problem


@pytest.mark.timeout(400)
def test_a_short_soak(namespaces):
    result = crossing.in_namespaces(200, 1, seed=1)
    assert (result["sent"], result["partitions"], soak.failures(result)) == (200, 1, {})


def stderr_of(process):
    process.popen.wait(60)
    return process.stderr.read_text()


@pytest.mark.parametrize("version", ["0.2", "0.3"])
def test_mail_for_an_older_bridge_waits_and_says_so_until_that_is_upgraded(
    server, laptop, hub, released, version
):
    inboxd.create_team("demo", "lead", **laptop.where)
    laptop.bridge(server.url, "lead@demo")
    older = released(version, hub, "worker@demo", server.url)
    wait_for(lambda: remote(laptop))
    post(laptop, "waits")
    cause = "the machine hub runs an older inboxd"
    wait_for(lambda: cause in "".join(inboxd.status(**laptop.where).errors), every=0.1)
    refused = hub.run("bridge", "worker@demo", "--url", server.url, code=1).stderr
    assert f"process {older.popen.pid}, of an older inboxd" in refused
    older.stop()
    hub.bridge(server.url, "worker@demo")  # with no --force, so it is known as the same machine
    assert texts(arrived(hub, 1)) == ["waits"]


def test_a_config_in_mid_edit_does_not_stop_a_running_bridge(server, laptop, hub):
    hub.config.write_text("")
    hub.bridge(server.url, "worker@demo", "--config", hub.config)
    hub.config.write_text("[half")
    laptop.bridge(server.url, "lead@demo")
    wait_for(lambda: remote(hub))
    post(hub, to="lead@demo", sender="worker")
    assert texts(arrived(laptop, 1, "lead")) == ["hello"]


def test_a_tasks_end_reaches_its_sender_on_another_machine(pair, laptop, hub):
    def states():
        return {each.text: each.state for each in inboxd.tasks(all=True, **laptop.where)}

    for text in ("answered", "silent", "refused", "closed"):
        last = post(laptop, text, task=True)
    arrived(hub, 4)
    assert set(states().values()) == {"waiting"}
    inboxd.close_tasks(last, **laptop.where)
    wait_for(lambda: len(inboxd.tasks(**hub.where)) == 3)
    text = f"$(tee -a {hub.home}/had; echo >>{hub.home}/had)"
    line = f"case {text} in answered) echo yes;; refused) exit 65;; esac"
    hub.start("watch", "worker@demo", "--mark-read", "--reply", "--input", "text", "--exec", line)
    ends = {"answered": "done", "silent": "done", "refused": "failed", "closed": "cancelled"}
    wait_for(lambda: states() == ends)
    assert "exit 65" in inboxd.tasks(**laptop.where)[0].cause
    types = sorted(each.type for each in inboxd.read("lead@demo", **laptop.where))
    assert types == ["message", "task_handled", "task_unanswered"]
    wait_for(lambda: hub.flags() == [True, True, False, True, True])
    assert (hub.home / "had").read_text().split() == ["answered", "silent", "refused"]


def test_a_task_that_is_given_up_on_either_machine_is_over_on_both(pair, laptop, hub):
    def states(machine):
        return [each.state for each in inboxd.tasks(all=True, **machine.where)]

    dead = post(laptop, "dead", task=True)
    arrived(hub, 1)
    hub.run("watch", "worker@demo", "--name=w", "--mark-read", "--once", "--exec=exit 65", code=1)
    *_, never_had = (post(laptop, text, task=True) for text in ("closed", "unsent", "never had"))
    _, closed, unsent, _ = wait_for(lambda: len(found := inboxd.tasks(**hub.where)) == 4 and found)
    for _ in range(2):
        inboxd.close_tasks(closed, **hub.where), inboxd.unsend(unsent, **hub.where)
    inboxd.close_tasks(dead, never_had, **laptop.where)
    wait_for(lambda: states(laptop) == ["cancelled", "failed", "failed", "cancelled"])
    wait_for(lambda: states(hub) == ["cancelled"] * 4)
    causes = [each.cause for each in inboxd.tasks(**laptop.where)]
    assert causes == ["it was unsent on the machine of worker"] * 2
    assert len(inboxd.log(types="task_unanswered", **hub.where)) == 3
    (row,) = inboxd.status("worker@demo", **hub.where).inboxes
    assert (row.unread, row.dead, inboxd.doctor(**hub.where)) == (0, 0, [])
