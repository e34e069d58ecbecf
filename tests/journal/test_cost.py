"""Cost, counted in SQLite's steps and transactions. scripts/bench has the times."""

import sqlite3
from collections import Counter

import anyio
import pytest

import inboxd
from inboxd.engine.core import Core
from inboxd.journal import WouldBlockError
from inboxd.journal.connection import _UNSYNCED_LOG_BYTES
from inboxd.mailbox import archive, document, inbox as inbox_file
from inboxd.mailbox.settings import resolve
from inboxd.values.outcome import Outcome
from inboxd.values.subscription import make_subscription
from lab.sandbox import INBOXD, wait_for
from support import entry, running, send, texts


@pytest.fixture
def steps(monkeypatch):
    """`steps(work)` is how many hundred steps SQLite takes for it."""
    count, connect = Counter(), sqlite3.connect

    def counting(*args, **keywords):
        db = connect(*args, **keywords)
        db.set_progress_handler(lambda: count.update(["steps"]), 100)
        return db

    def measure(work):
        count.clear()
        work()
        return count["steps"]

    monkeypatch.setattr(sqlite3, "connect", counting)
    return measure


def fill(box, count, team="demo", **keys):
    box.put([entry(str(number), age=count - number, **keys) for number in range(count)], team=team)


async def take_in_a_batch(address):
    async with inboxd.listen(address) as inbox:
        for event in await anext(inbox.batches()):
            await inbox.ack(event)


@pytest.mark.parametrize("take", [inboxd.read, lambda to: anyio.run(take_in_a_batch, to)])
def test_ten_times_the_unread_mail_costs_about_ten_times_as_much(box, steps, take):
    fill(box, 200, "small"), fill(box, 2000, "large")
    small, large = (steps(lambda t=team: take(f"worker@{t}")) for team in ("small", "large"))
    assert all(box.flags(team="large"))
    assert large < 13 * small


@pytest.mark.parametrize("in_the_way", ["dead", "claimed"])
def test_what_is_dead_or_claimed_does_not_slow_the_mail_behind_it(box, steps, in_the_way):
    def cost(team, number):
        subscription = make_subscription("test", {"inboxes": f"worker@{team}", "mark_read": True})
        box.put([entry(str(n)) for n in range(number + 200)], team=team)
        with Core(resolve({})) as other, Core(resolve({})) as core:
            other.start([subscription]), core.start([subscription])
            if in_the_way == "claimed":
                other.take_for(other.taker, number)
            else:
                for window in core.take_for(core.taker, number):
                    core.taker.finish(window, Outcome("rejected"))
            core.take_for(core.taker, 1)
            return steps(lambda: [core.take_for(core.taker, 1)[0] for _ in range(199)])

    assert cost("many", 2000) < 3 * cost("few", 1)


def test_the_cost_of_log_follows_what_is_shown(box, steps, monkeypatch):
    for team, count in (("small", 100), ("large", 5000)):
        fill(box, count, team, read=True)
        inboxd.compact(f"worker@{team}", keep=count // 2)
    inboxd.status()
    calls, parse, decode = Counter(), inbox_file.parse, archive.decode_entry
    monkeypatch.setattr(inbox_file, "parse", lambda *a: calls.update(["file"]) or parse(*a))
    monkeypatch.setattr(archive, "decode_entry", lambda *a: calls.update(["line"]) or decode(*a))
    large = steps(lambda: inboxd.log("*@large", limit=1))
    assert (calls["file"], calls["line"] < 200) == (0, True)
    assert large < 3 * steps(lambda: inboxd.log("*@small", limit=1))
    for state_dir in (None, "another"):
        assert texts(inboxd.log("*@large", limit=2501, state_dir=state_dir))[:2] == ["2499", "2500"]


def test_a_crowd_of_consumers_takes_each_message_once_and_writes_little(box, demo, monkeypatch):
    changes, connect = set(), sqlite3.connect

    def counting(*args, **keywords):
        db = connect(*args, **keywords)
        db.set_trace_callback(lambda sql: sql == "COMMIT" and changes.add((db, db.total_changes)))
        return db

    monkeypatch.setattr(sqlite3, "connect", counting)
    poller, seen = inboxd.Poller(), []
    for _ in range(40):
        poller.on_message("worker@demo", mark_read=True)(seen.append)
    with running(poller):
        for number in range(200):
            send(str(number))
        wait_for(lambda: all(box.flags()))
    assert sorted(map(int, texts(seen))) == list(range(200))
    assert len(changes) < 200 * 5  # a few writes for each message, and not one for each consumer


class TestAQuickTransaction:
    """It runs on the host's event loop, so it must refuse whatever could take long."""

    @pytest.fixture
    def core(self, demo):
        with Core(resolve({})) as core:
            core.start([make_subscription("test", {"inboxes": "worker@demo"})])
            self.take(core, quick=False)
            yield core

    def take(self, core, most=1, quick=True):
        core.scan(core.inboxes[0])
        (taker,) = core.takers
        return [window.events[0].text for window in core.take_for(taker, most, quick=quick)]

    def assert_refused(self, core, expected, most=1):
        with pytest.raises(WouldBlockError):
            self.take(core, most)
        assert self.take(core, most, quick=False) == expected

    def test_takes_a_small_message(self, core):
        send()
        assert self.take(core) == ["hello"]

    def test_decodes_no_large_message(self, core):
        self.assert_refused(core, [send("x" * 1_000_000).text])

    def test_walks_no_long_queue(self, box, core):
        fill(box, 100)
        self.assert_refused(core, list(map(str, range(100))), most=100)

    def test_makes_no_commit_that_could_sync(self, box, core):
        send()
        with (box.state / "journal.sqlite3-wal").open("r+b") as log:
            log.truncate(_UNSYNCED_LOG_BYTES + 1)
        self.assert_refused(core, ["hello"])

    def test_waits_for_no_lock(self, box, core):
        send()
        core.scan(core.inboxes[0])
        other = sqlite3.connect(box.state / "journal.sqlite3")
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(WouldBlockError):
            self.take(core)
        other.close()
        assert self.take(core) == ["hello"]


def test_a_message_beside_a_waiting_ask_costs_the_same_after_many_others(box, demo, steps):
    def cost():
        box.put([], "lead"), inboxd.status()
        return steps(
            lambda: [(send(to="lead@demo", sender="x"), inboxd.status()) for _ in range(9)]
        )

    box.spawn(INBOXD, "ask", "worker@demo", "?", "--as", "lead")
    wait_for(box.entries)
    early = cost()
    box.put([entry(str(number), "x") for number in range(3000)], "lead"), inboxd.status()
    assert cost() < 3 * early


def test_our_own_flag_writes_are_not_parsed_again(box, monkeypatch):
    fill(box, 100)
    parsed, read_entry = [], document._read_entry
    monkeypatch.setattr(document, "_read_entry", lambda *a: parsed.append(a) or read_entry(*a))
    inboxd.read("worker@demo")
    assert (len(parsed), all(box.flags())) == (100, True)
