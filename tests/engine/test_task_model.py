"""Tasks beside a plain model, through kills and restarts.

Each ends in one state, and its sender is told exactly once for each stall or failure.
"""

import json
import shutil
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unittest import mock

from hypothesis import settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import inboxd
from inboxd.api.tasks import owed_by, report_stall
from inboxd.engine import tasks
from inboxd.engine.core import Core
from inboxd.journal.store import revoking
from inboxd.mailbox.settings import resolve
from inboxd.values.outcome import DONE, Outcome
from inboxd.values.subscription import make_subscription

ACTIONS = {"agent": "session", "worker": "command"}
ENDS = ("done", "cancelled")
KILLS = st.sampled_from([None, None, "before the write", "after the write"])


class Killed(BaseException):
    pass


class Tasks(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp(dir="."))
        self.where = {"roots": self.folder / "teams", "state_dir": self.folder / "state"}
        inboxd.create_team("demo", "lead", list(ACTIONS), **self.where)
        self.settings, self.ahead, real_time = resolve(self.where), 0, time.time
        self.patches = [
            mock.patch("time.time", lambda: real_time() + self.ahead),
            mock.patch.object(revoking, "IN_DOUBT_FOR", 0),
        ]
        for patch in self.patches:
            patch.start()
        self.sent, self.state, self.expiring = {}, {}, set()  # each by a task's text
        self.had, self.told = set(), set()
        self.words = Counter()  # that its sender has been sent
        self.cores = {}
        for member in ACTIONS:
            self.start(member)

    def teardown(self):
        try:
            self.tell(None)
            assert all(text in self.told for text in self.those("stalled", "failed"))
            self.the_sender_has_had_just_its_words()
        finally:
            for core in self.cores.values():
                core.close(0)
            for patch in self.patches:
                patch.stop()
            shutil.rmtree(self.folder)

    def those(self, *states, member=None):
        found = (text for text, state in self.state.items() if state in states)
        return [text for text in found if member in (None, self.sent[text].member)]

    def start(self, member):
        terms = {"inboxes": f"{member}@demo", "name": member, "mark_read": True, "attempts": 1}
        subscription = make_subscription(ACTIONS[member], terms | {"rate_limit": 0})
        self.cores[member] = core = Core(self.settings)
        core.start([replace(subscription, unordered=True)])

    @rule(member=st.sampled_from(list(ACTIONS)), expires=st.sampled_from([None, None, 500]))
    def send(self, member, expires):
        text, options = str(len(self.sent)), {"expires": expires, **self.where}
        (self.sent[text],) = inboxd.send(
            f"{member}@demo", text, sender="lead", task=True, **options
        )
        self.state[text] = "waiting"
        self.expiring.update([text] if expires else [])

    @precondition(lambda self: self.those("waiting"))
    @rule(member=st.sampled_from(list(ACTIONS)), fails=st.booleans())
    def deliver(self, member, fails):
        if not (core := self.cores.get(member)):
            return
        core.scan(next(iter(core.inboxes)))
        core.taker.wake_all()
        for window in core.take_for(core.taker, 1):
            event = window.events[0]
            is_open = self.state.get(event.text) == "waiting"
            fails &= is_open
            core.taker.finish(window, Outcome("rejected", "no") if fails else DONE)
            self.had.add(event.text)
            if is_open:
                succeeded = "working" if member == "agent" else "done"
                self.state[event.text] = "failed" if fails else succeeded
        core.take_for(core.taker, 0)
        core.finish_flags()

    @precondition(lambda self: self.had)
    @rule(index=st.integers(0, 9), progress=st.booleans())
    def reply(self, index, progress):
        if not (had := [text for text in self.sent if text in self.had]):
            return
        text = had[index % len(had)]
        if progress and self.state[text] == "failed":
            return
        inboxd.reply(self.sent[text], "word", progress=progress, **self.where)
        if self.state[text] not in ENDS and not progress:
            self.state[text] = "done"
        elif self.state[text] == "stalled":  # the work has gone on, so another stall is news
            self.told.discard(text)
            self.state[text] = "working" if "agent" in self.cores else "stalled"

    @precondition(lambda self: "agent" in self.cores and self.those("working"))
    @rule(kill=KILLS)
    def go_idle(self, kill):
        task = owed_by("agent@demo", self.settings)[0].record
        self.telling(kill, lambda: report_stall(task, tasks.WENT_IDLE, "", self.settings))
        if kill != "before the write":
            self.state[task.event.text] = "stalled"

    @rule(member=st.sampled_from(list(ACTIONS)), is_killed=st.booleans())
    def stop_or_start(self, member, is_killed):
        if not (core := self.cores.pop(member, None)):
            self.start(member)
            untold = set(self.those("stalled", member=member)) - self.told
            self.state |= dict.fromkeys(untold, "working")
            return
        if is_killed:
            for owner in core._subscriptions._owners.values():
                owner.release()
            core.journal.close()
        else:
            core.close(0)
        self.state |= dict.fromkeys(self.those("working", member=member), "stalled")

    @precondition(lambda self: self.expiring)
    @rule()
    def let_time_pass(self):
        self.ahead += 1000
        late = self.expiring.intersection(self.those("waiting")) - self.had
        self.state |= dict.fromkeys(late, "failed")
        self.expiring = set()

    @precondition(lambda self: self.those("waiting", "working", "stalled", "failed"))
    @rule(index=st.integers(0, 9))
    def close(self, index):
        open_ones = self.those("waiting", "working", "stalled", "failed")
        inboxd.close_tasks(self.sent[text := open_ones[index % len(open_ones)]], **self.where)
        self.state[text] = "cancelled"

    @rule(kill=KILLS)
    def tell(self, kill):
        with Core(self.settings) as core:
            core.start()
            self.telling(kill, lambda: tasks.tell_senders(core))

    def telling(self, kill, act):
        append = tasks.inbox_file.append

        def write(inbox, sources, settings):
            if kill == "before the write":
                raise Killed
            append(inbox, sources, settings)
            named = json.loads(sources[0])["reply_to"]
            text = next(text for text, event in self.sent.items() if event.id == named)
            assert text not in self.told
            assert self.state[text] in ("working", "stalled", "failed")
            self.told.add(text)
            self.words[named] += 1
            if kill:
                raise Killed

        with mock.patch.object(tasks.inbox_file, "append", write), suppress(Killed):
            act()
        if kill == "after the write":  # the next teller has not been shown it by anybody
            return self.tell(None)
        return None

    @rule()
    def archive_the_senders_mail(self):
        inboxd.ack(*inboxd.read("lead@demo", peek=True, **self.where), **self.where)
        inboxd.compact("*@demo", **self.where)

    @invariant()
    def each_task_has_its_one_state(self):
        found = inboxd.tasks(all=True, **self.where)
        assert sorted((each.text, each.state) for each in found) == sorted(self.state.items())

    @invariant()
    def the_sender_has_had_just_its_words(self):
        words = inboxd.log("lead@demo", types="task_unanswered", limit=None, **self.where)
        assert Counter(each.extra["reply_to"] for each in words) == self.words
        assert len({each.extra["msg_id"] for each in words}) == len(words)


TestTasks = Tasks.TestCase
TestTasks.settings = settings(max_examples=settings().max_examples // 3, stateful_step_count=30)
