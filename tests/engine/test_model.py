"""The engine beside a plain model, under any mix of what other programs and crashes do."""

import json
import shutil
import tempfile
import time
from collections import Counter
from itertools import takewhile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

import inboxd
from inboxd.engine import loops, taking
from inboxd.engine.core import Core
from inboxd.journal.store import revoking
from inboxd.mailbox.settings import resolve
from inboxd.values.address import Inbox
from inboxd.values.outcome import DONE, INTERRUPTED, RELEASED, Outcome
from inboxd.values.subscription import make_subscription
from support import texts

ATTEMPTS = 2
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
        self.now = time.monotonic()  # for windows it stands still, until a rule moves it
        clocks = SimpleNamespace(monotonic=lambda: self.now, time=time.time)
        self.still = [mock.patch.object(module, "time", clocks) for module in (taking, loops)]
        self.still.append(
            mock.patch.object(revoking, "IN_DOUBT_FOR", 0)
        )  # no run goes on meanwhile
        for patch in self.still:
            patch.start()
        self.path.parent.mkdir(parents=True)
        self.save([])
        self.sent = 0
        self.seen, self.consumed = set(), set()
        self.owed = {name: [] for name in NAMES}
        self.attempts, self.crashes = Counter(), Counter()  # by name and text
        self.had, self.urgent, self.revoked = set(), set(), set()  # the first by name and text
        self.not_before, self.expires_at, self.has_timed_mail = {}, {}, False
        self.start()

    def start(self):
        self.core = Core(self.settings)
        self.core.start(self.subscriptions())
        self.takers = dict(zip(NAMES, self.core.takers, strict=True))
        self.note_what_is_there()

    def subscriptions(self):
        """They have a handler, and so get windows. The rules play its part."""
        terms = (TERMS | {"name": name, "mark_read": name == "consumer"} for name in NAMES)
        return [make_subscription("test", each).handled_by(print, ()) for each in terms]

    def teardown(self):
        try:
            self.look()
            for name in NAMES:
                while self.owed[name]:
                    self.deliver(name, 1, 0, "succeeds")
                assert self.take(name) == []
            self.write_flags()
        finally:
            self.core.close(0)
            for patch in (self.clock, *self.still):
                patch.stop()
            shutil.rmtree(self.folder)

    def take(self, name, most=8):
        return self.core.take_for(self.takers[name], most)

    def load(self):
        return json.loads(self.path.read_bytes())

    def save(self, entries, indent=2, codec="utf-8"):
        self.path.write_bytes(json.dumps(entries, indent=indent).encode(codec))

    def note_what_is_there(self):
        for each in self.load():
            if each["text"] not in self.seen:
                self.seen.add(each["text"])
                if self.not_before.get(each["text"], 0) <= time.time():
                    self.not_before.pop(each["text"], None)
                    self.queue(each["text"])

    def queue(self, text):
        for owed in self.owed.values():
            owed[:] = sorted([*owed, text], key=lambda each: each not in self.urgent)

    def take_back(self, text, names):
        self.not_before.pop(text, None)
        for name in names:
            self.owed[name][:] = [each for each in self.owed[name] if each != text]

    def is_in_the_file(self, text):
        return text in texts(self.load())

    def succeed(self, name, handled):
        assert handled == self.owed[name][: len(handled)]
        del self.owed[name][: len(handled)]
        self.consumed.update(handled if name == "consumer" else ())

    @rule(count=st.integers(2, 6))
    def send_a_burst(self, count):
        for _ in range(count):
            self.send(ours=False)
        self.look()

    @rule(ours=st.booleans())
    def send(self, ours):
        self.sent += 1
        if ours:
            inboxd.send("worker@demo", str(self.sent), sender="lead", **self.where)
        else:
            self.save([*self.load(), {"from": "lead", "text": str(self.sent), "read": False}])

    @rule(
        priority=st.sampled_from([None, "urgent", "urgent", "quiet"]), looks=st.booleans(),
        after=st.sampled_from([None, None, 600, 1600]), expires=st.sampled_from([None, 1900, 2900]),
    )  # fmt: skip
    def send_steered(self, priority, after, expires, looks):
        self.sent += 1
        text, options = str(self.sent), {"priority": priority, "after": after, "expires": expires}
        inboxd.send("worker@demo", text, sender="lead", **options, **self.where)
        self.urgent.update([text] if priority == "urgent" else [])
        for times, seconds in ((self.not_before, after), (self.expires_at, expires)):
            times.update({text: time.time() + seconds} if seconds else {})
        self.has_timed_mail |= bool(after or expires)
        if looks:
            self.look()

    @precondition(lambda self: self.not_before or self.expires_at)
    @rule(who_is_first=st.sampled_from(["we", "another process", "our successor"]))
    def let_time_pass(self, who_is_first):
        self.look()
        self.clock_is_ahead += 1000
        if who_is_first == "another process":
            inboxd.status(**self.where)
        elif who_is_first == "our successor":
            self.restart(crash=True)
        self.core.step(0)
        for text in sorted(self.seen & set(self.not_before), key=self.not_before.get):
            if self.not_before[text] <= time.time():
                del self.not_before[text]
                self.queue(text)
        for text in [each for each, moment in self.expires_at.items() if moment <= time.time()]:
            del self.expires_at[text]
            is_begun = ("consumer", text) in self.had
            self.take_back(text, [name for name in NAMES if (name, text) not in self.had])
            if not is_begun and self.is_in_the_file(text):
                self.revoked.add(text)
                self.consumed.add(text)

    @precondition(lambda self: self.seen)
    @rule(index=st.integers(0, 5))
    def unsend_a_recent_one(self, index):
        self.look()
        self.unsend(sorted(self.seen, key=int, reverse=True)[index % len(self.seen)])

    def unsend(self, text):
        (event,) = (each for each in inboxd.log(limit=0, **self.where) if each.text == text)
        is_in_time = ("consumer", text) not in self.had and self.is_in_the_file(text)
        if is_in_time or text in self.revoked:
            inboxd.unsend(event, **self.where)
            assert all(each["read"] for each in self.load() if each["text"] == text)
            self.take_back(text, NAMES)
            self.revoked.add(text)
            self.consumed.add(text)
        else:
            with pytest.raises(inboxd.TooLateError):
                inboxd.unsend(event, **self.where)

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

    @precondition(lambda self: not self.has_timed_mail)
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
            self.core.reload(self.settings, self.subscriptions())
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
            for owner in self.core._subscriptions._owners.values():
                owner.release()
            self.core.journal.close()
        else:
            self.core.close(0)
        self.start()

    @precondition(lambda self: any(self.owed.values()))
    @rule(
        name=st.sampled_from(NAMES), size=st.sampled_from([1, 2, 5]), successes=st.integers(0, 4),
        end=st.sampled_from(["succeeds", "fails", "crashes", "cut"]), is_slow=st.booleans(),
        is_unsent=st.booleans(), before=st.sampled_from([None, None, "stop", "crash", "unsend"]),
    )  # fmt: skip
    def deliver(self, name, size, successes, end, is_slow=False, is_unsent=False, before=None):
        """Take a window of up to `size`. Some of its runs succeed, and the next comes to `end`.

        Or something happens `before` that one is handed over.
        """
        taker, owed = self.takers[name], self.owed[name]
        taker._window_size = size
        opened = self.take(name)

        def may_be_reserved(text):
            is_new = not self.attempts[name, text] + self.crashes[name, text]
            return is_new and text not in self.expires_at

        claimed = list(takewhile(may_be_reserved, owed[:size])) or owed[:1]
        assert len(opened) == len(claimed[:1])
        if not opened:
            return
        (window,), handled = opened, claimed[: min(successes, len(claimed) - 1)]
        assert (len(window.waiting), self.take(name)) == (len(claimed) - 1, [])
        for text in handled:
            assert (texts(window.events), window.events[0].attempt) == ([text], 1)
            assert self.hand_over(taker, window)
            taker.finish(window, DONE)
        key = name, (text := claimed[len(handled)])
        assert (texts(window.events), window.events[0].attempt) == ([text], self.attempts[key] + 1)
        # An observer that has begun on a message goes on with it after its expiry.
        assert all((name, each) in self.had for each in self.revoked.intersection(claimed))
        self.had.update((name, each) for each in handled)
        if before == "stop" or (before and window.is_staged):
            self.interrupt_before_the_handover(before, key, window, handled)
            return
        assert self.hand_over(taker, window)
        is_cut_off = end == "crashes" and not is_slow  # so nobody knows how far it got
        self.had.update((name, each) for each in (claimed if is_cut_off else [text]))
        if is_unsent and name == "consumer":
            self.unsend(text)
            self.note_what_is_there()
        if is_slow:  # so the timer records the successes, and makes this one an attempt
            self.now += 1
            assert self.take(name) == []
        elif end == "crashes" and len(claimed) > 1:  # all of them come again, with no attempt used
            self.crashes.update((name, each) for each in claimed)
            self.restart(crash=True)
            return
        self.succeed(name, handled)
        if end == "cut":
            self.restart(crash=False)
            return
        self.attempts[key] += 1
        is_spent = self.attempts[key] >= ATTEMPTS
        if end == "crashes":
            self.crashes[key] += 1
            is_spent &= self.crashes[key] > 1
            self.restart(crash=True)
        else:
            taker.finish(window, DONE if end == "succeeds" else Outcome("failed"))
            taker.finish(window, INTERRUPTED)  # as a stop would, if the window has more
            self.take(name, 0)
        if end == "succeeds":
            self.succeed(name, [text])
        elif is_spent:
            owed.remove(text)

    def hand_over(self, taker, window):
        """As the runner does."""
        is_recorded = not window.is_staged or self.core.record_handover(taker, window)
        return is_recorded and taker.hand_over(window)

    def interrupt_before_the_handover(self, how, key, window, handled):
        name, text = key
        self.succeed(name, handled)
        if how == "unsend":
            self.unsend(text)
            self.note_what_is_there()
            if text in self.revoked and key not in self.had:
                assert not self.hand_over(self.takers[name], window)
            self.takers[name].finish(window, RELEASED)
            self.take(name, 0)
            return
        self.restart(crash=how == "crash")
        if how == "crash":
            self.attempts[key] += 1
            self.crashes[key] += 1
            if self.attempts[key] >= ATTEMPTS and self.crashes[key] > 1:
                self.owed[name].remove(text)


def test_a_flag_that_is_set_back_long_after_is_set_again():
    model = Promises()
    model.send(ours=False)
    model.look()
    model.deliver("consumer", 1, 0, "succeeds")
    model.write_flags()
    model.set_flags_back()
    model.write_flags()
    assert model.load()[0]["read"] is True
    model.teardown()


TestPromises = Promises.TestCase
TestPromises.settings = settings(max_examples=settings().max_examples // 3, stateful_step_count=40)
