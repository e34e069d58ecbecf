"""The engine beside a plain model, under any mix of what other programs and crashes do."""

import json
import shutil
import tempfile
import time
from pathlib import Path
from unittest import mock

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

import inboxd
from inboxd.engine.core import Core
from inboxd.engine.scheduler import NOTHING, Limits
from inboxd.mailbox.settings import resolve
from inboxd.values.address import Inbox
from inboxd.values.outcome import DONE, Outcome
from inboxd.values.subscription import make_subscription

ATTEMPTS = 2
ONE_AN_INBOX = Limits(8, runs_an_inbox=1, counts_running=True)
NAMES = ("observer", "consumer")
TERMS = {"inboxes": "worker@demo", "attempts": ATTEMPTS, "backoff": 0, "rate_limit": 0}


class Promises(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp(dir="."))
        self.where = {"roots": self.folder / "teams", "state_dir": self.folder / "state"}
        self.settings = resolve(self.where)
        self.path = Path(self.settings.roots[0], "demo/inboxes/worker.json")
        self.clock_is_ahead, real_time = 0, time.time
        self.clock = mock.patch("time.time", lambda: real_time() + self.clock_is_ahead)
        self.clock.start()
        self.path.parent.mkdir(parents=True)
        self.save([])
        self.sent = 0
        self.seen, self.consumed = set(), set()
        self.owed = {name: [] for name in NAMES}
        self.attempts = dict.fromkeys(NAMES, 0)  # at the first message that is owed
        self.crashes = dict.fromkeys(NAMES, 0)
        self.start()

    def start(self):
        self.core = Core(self.settings)
        self.core.start(
            [
                make_subscription("test", TERMS | {"name": name, "mark_read": name == "consumer"})
                for name in NAMES
            ]
        )
        self.schedulers = dict(zip(NAMES, self.core.subscriptions, strict=True))
        self.note_what_is_there()

    def teardown(self):
        try:
            self.look()
            for name in NAMES:
                while self.owed[name]:
                    self.deliver(name, "succeeds")
                assert self.advance(name) == []
            self.write_flags()
        finally:
            self.core.close(0)
            self.clock.stop()
            shutil.rmtree(self.folder)

    def advance(self, name, limits=ONE_AN_INBOX):
        return self.core.advance(self.schedulers[name], limits)

    def load(self):
        return json.loads(self.path.read_bytes())

    def save(self, entries, indent=2, codec="utf-8"):
        self.path.write_bytes(json.dumps(entries, indent=indent).encode(codec))

    def note_what_is_there(self):
        for each in self.load():
            if each["text"] not in self.seen:
                self.seen.add(each["text"])
                for name in NAMES:
                    self.owed[name].append(each["text"])

    def finish_first(self, name):
        self.owed[name].pop(0)
        self.attempts[name] = self.crashes[name] = 0

    @rule(ours=st.booleans())
    def send(self, ours):
        self.sent += 1
        if ours:
            inboxd.send("worker@demo", str(self.sent), sender="lead", **self.where)
        else:
            self.save([*self.load(), {"from": "lead", "text": str(self.sent), "read": False}])

    @rule(indexes=st.sets(st.integers(0, 5)))
    def prune(self, indexes):
        self.save([each for index, each in enumerate(self.load()) if index not in indexes])

    @rule(indent=st.sampled_from([None, 4]), codec=st.sampled_from(["utf-8", "utf-16"]))
    def reformat(self, indent, codec):
        entries = [dict(reversed(each.items())) | {"type": "message"} for each in self.load()]
        self.save(entries, indent, codec)

    @rule()
    def set_flags_back(self):
        self.save([each | {"read": False} for each in self.load()])

    @rule()
    def drop_ids(self):
        self.save([{key: each[key] for key in each if key != "msg_id"} for each in self.load()])

    @rule(seconds=st.sampled_from([-3600, -3, 3, 3600]))
    def shift_the_clock(self, seconds):
        self.clock_is_ahead += seconds

    @rule(while_running=st.booleans())
    def move_the_root(self, while_running):
        if not while_running:
            self.core.close(0)
        root = self.path.parents[2].resolve()
        root.symlink_to(root.rename(root.with_name(f"{root.name}+")))
        if while_running:
            self.core.reload(self.settings, list(self.core.subscriptions.wanted.values()))
            self.note_what_is_there()
        else:
            self.start()

    @rule()
    def look(self):
        assert self.core.scan(Inbox(self.core.settings.roots[0], "demo", "worker"))
        self.note_what_is_there()

    @rule()
    def look_from_another_process(self):
        inboxd.status(**self.where)
        self.look()

    @rule()
    def compact(self):
        unread = [each for each in self.load() if not each["read"]]
        inboxd.compact("worker@demo", **self.where)
        assert self.load() == unread
        self.look()

    @rule()
    def write_flags(self):
        before = self.load()
        self.look()
        self.core.finish_flags()
        assert self.load() == [each | {"read": each["text"] in self.consumed} for each in before]

    @rule(crash=st.booleans())
    def restart(self, crash):
        if crash:
            for owner in self.core.subscriptions._owners.values():
                owner.release()
            self.core.journal.close()
        else:
            self.core.close(0)
        self.start()

    @precondition(lambda self: any(self.owed.values()))
    @rule(name=st.sampled_from(NAMES), end=st.sampled_from(["succeeds", "fails", "crashes", "cut"]))
    def deliver(self, name, end):
        started = self.advance(name)
        assert [delivery.events[0].text for delivery in started] == self.owed[name][:1]
        if not started:
            return
        assert self.advance(name) == []
        (delivery,) = started
        assert delivery.events[0].attempt == self.attempts[name] + 1
        self.attempts[name] += end != "cut"
        spent = self.attempts[name] >= ATTEMPTS
        if end in ("crashes", "cut"):
            self.crashes[name] += end == "crashes"
            if end == "crashes" and spent and self.crashes[name] > 1:
                self.finish_first(name)
            self.restart(end == "crashes")
            return
        self.schedulers[name].end(delivery, DONE if end == "succeeds" else Outcome("failed"))
        self.advance(name, NOTHING)
        if end == "succeeds" and name == "consumer":
            self.consumed.add(delivery.events[0].text)
        if end == "succeeds" or spent:
            self.finish_first(name)


def test_a_flag_that_is_set_back_long_after_is_set_again():
    model = Promises()
    model.send(ours=False)
    model.look()
    model.deliver("consumer", "succeeds")
    model.write_flags()
    model.set_flags_back()
    model.write_flags()
    assert model.load()[0]["read"] is True
    model.teardown()


TestPromises = Promises.TestCase
TestPromises.settings = settings(max_examples=settings().max_examples // 3, stateful_step_count=40)
