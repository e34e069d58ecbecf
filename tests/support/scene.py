"""A courier with no agent, no files and no clock: each test says what time it is."""

import os
from dataclasses import replace

from inboxd.agents.clients import CLIENTS
from inboxd.agents.parcels import WAKE_LINE
from inboxd.agents.terminal.courier import Moment, Reach, RowKind
from inboxd.testing import make_event


class Scene:
    """One agent's courier, and the time."""

    def __init__(self, name="codex", **options):
        self.courier, self.now = CLIENTS[name].courier("the primer", **options), 100
        self.reach = Reach.ANY_TIME if CLIENTS[name].wakes_by_monitor else Reach.WHEN_IDLE

    @property
    def phase(self):
        return self.courier.phase

    @property
    def wake_in(self):
        return max(0, self.courier.wake_at(self.reach) - self.now)

    def mail(self, text="hello", **keys):
        event = replace(make_event(text), id=os.urandom(6).hex(), extra=keys)
        self.courier.stage(event, self.now)
        return event

    def hook(self, moment, text=""):
        self.courier.on_given(decision := self.courier.on_hook(moment, self.now, self.reach, text))
        return decision

    def turn(self, tool="mcp__inboxd_mail__reply"):
        self.wake()
        self.proof(self.hook(Moment.PROMPT, WAKE_LINE))
        self.hook(Moment.BEFORE_TOOL, tool)
        self.hook(Moment.END)

    def row(self, kind, text=""):
        self.courier.on_row(kind, text, self.now)

    def proof(self, decision):
        self.row(RowKind.INPUT, decision.text)
        self.row(RowKind.OUTPUT)

    def wake(self):
        assert self.wake_in == 0
        decision = self.courier.begin_wake(self.now)
        self.courier.on_wake_sent()
        return decision

    def after(self, seconds):
        self.now += seconds
        self.courier.ledger.judge(self.now, can_be_proved=True)
        self.courier.end_waits(self.now)
        return self.courier.ledger.take_news()
