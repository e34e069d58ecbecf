"""What an agent does between our prompts: its jobs, and the turns that it runs by itself.

Each job belongs to the message in whose turn it began, and so do the words that follow its end.
Claude Code reports its jobs and its turns. Of any other agent, a job is a command that still runs
after the turn, and a turn of its own has ended once it falls silent.
"""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import suppress

import anyio
import psutil

from inboxd import Event
from inboxd.agents.calls import Json
from inboxd.agents.clients.base import LAUNCHED_MCP_COMMAND
from inboxd.agents.headless.member import HeadlessMember
from inboxd.agents.headless.process import AgentProcess
from inboxd.agents.headless.turn import Turn, at
from inboxd.mailbox import receipts
from inboxd.runtime.threads import in_thread
from inboxd.values.lineage import Origin

_SILENCE = 2.0  # seconds, after which nothing more is expected
_LONGEST_SILENCE = 120.0  # in a turn of its own, after which mail waits for that no longer
_SHELLS = ("sh", "bash", "zsh", "dash", "fish")
_ENDED_UNTOLD = (
    "inboxd: the background work for your message {id} has ended. The agent was on other mail"
    " then, so ask it for the result."
)
_STOPPED = (
    "inboxd: the agent has stopped while its work for your message {id} still ran, so no result"
    " will come."
)


class Background:
    def __init__(
        self, agent: AgentProcess, member: HeadlessMember, on_rest: Callable[[], None]
    ) -> None:
        """It calls `on_rest` whenever the agent may have ceased to be at work."""
        self._agent, self._member, self._on_rest = agent, member, on_rest
        self._event: Event | None = None  # whose turn runs, or ran last
        self._turn: Turn | None = None  # one of its own
        self._jobs: dict[str | psutil.Process, Event] = {}
        # The mail whose jobs have ended, and whether its sender is still to hear of that.
        self._ended: dict[Event, bool] = {}
        self._known: set[psutil.Process] = set()
        self._says_it_runs, self._requests = False, 0
        self._timer: asyncio.TimerHandle | None = None

    @property
    def has_jobs(self) -> bool:
        return bool(self._jobs)

    @property
    def is_at_work(self) -> bool:
        return self.has_jobs or self._is_in_a_turn

    @property
    def _is_in_a_turn(self) -> bool:
        """Or about to be, since a job has just ended."""
        return bool(self._turn or self._says_it_runs or self._ended)

    async def wait_for_its_turn(self, unless: anyio.Event) -> None:
        """A prompt would be merged into that turn, and one sender would get the other's answer."""
        while self._is_in_a_turn and not unless.is_set():
            if not self._requests and time.monotonic() > self._agent.heard_at + _LONGEST_SILENCE:
                return
            await anyio.sleep(0.02)

    def before_prompt(self, event: Event) -> None:
        self._end_turn()
        self._event = event

    async def find_jobs(self) -> None:
        """Called before the first prompt too, so that the agent's own helpers are no jobs."""
        if self._agent.reports_its_jobs or not (pid := self._agent.pid):
            return
        found = await in_thread(lambda: _commands_below(pid))
        if event := self._event:
            self._jobs |= dict.fromkeys(found - self._known, event)
        self._known = found
        if self._jobs:
            self._settle_in(0)

    def on_prompts_end(self) -> None:
        if self.is_at_work:
            self._settle_in(_SILENCE)
            self._show()

    def on_report(self, report: Json) -> None:
        """Claude Code's, which come during a prompt too."""
        if not self._event:
            return
        if report.get("subtype") == "session_state_changed":
            self._says_it_runs = report.get("state") != "idle"
        elif isinstance(tasks := report.get("tasks"), list):
            running = [str(at(each, "task_id")) for each in tasks]
            for job in [each for each in self._jobs if each not in running]:
                owner = self._jobs.pop(job)
                has_its_turn = owner == self._event and (self._turn or self._agent.is_prompted)
                self._ended[owner] = not has_its_turn
            self._jobs = dict.fromkeys(running, self._event) | self._jobs
        self._settle_in(_SILENCE if self._ended else 0)

    def on_update(self, update: Json) -> None:
        kind = update.get("sessionUpdate")
        if not self._event or not (self._turn or kind in ("agent_message_chunk", "tool_call")):
            return
        self._own_turn().on_update(update)
        if at(update, "_meta", "_claude/origin"):  # another turn may follow with no pause
            self._end_turn()
        self._show()
        self._settle_in(_SILENCE)

    async def permit(self, news: Json) -> bool:
        if not self._event:
            return False
        turn = self._own_turn()
        self._requests += 1
        try:
            return await self._member.permit(self._event, turn, news)
        finally:
            self._requests -= 1
            self._settle_in(_SILENCE)

    def on_exit(self) -> None:
        """The sender of a prompt that is under way hears of that from its outcome."""
        self._drop_ended_commands()
        owners = [*self._jobs.values(), *(each for each, waits in self._ended.items() if waits)]
        if self._turn and self._event and (self._says_it_runs or not self._turn.words):
            owners.append(self._event)
        self._end_turn()
        for owner in dict.fromkeys(owners):
            if not (self._agent.is_prompted and owner == self._event):
                self._member.tell(owner, _STOPPED.format(id=owner.id))
        self._event, self._jobs, self._ended, self._says_it_runs = None, {}, {}, False
        self._show()
        self._settle_in(0)

    def _own_turn(self) -> Turn:
        if not self._turn:
            self._drop_ended_commands()
            owner = next(iter([*self._ended, *reversed(self._jobs.values())]), self._event)
            assert owner
            self._ended.pop(owner, None)
            self._event, self._turn = owner, self._agent.new_turn()
            receipts.leave_origin(self._agent.receipt, Origin.of([owner]))
        return self._turn

    def _end_turn(self) -> None:
        if (turn := self._turn) and self._event:
            self._turn = None
            receipts.leave_origin(self._agent.receipt, None)
            self._member.tell(self._event, turn.words.strip(), *turn.rejections)

    def _drop_ended_commands(self) -> None:
        for job in [each for each in self._jobs if not (isinstance(each, str) or _runs(each))]:
            self._ended.setdefault(self._jobs.pop(job), False)

    def _settle_in(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, self._settle)

    def _settle(self) -> None:
        if not (self._agent.is_prompted or self._says_it_runs or self._requests):
            self._end_turn()
            for owner in (each for each, waits in self._ended.items() if waits):
                self._member.tell(owner, _ENDED_UNTOLD.format(id=owner.id))
            self._ended = {}
            self._drop_ended_commands()
            if self._ended or not all(isinstance(each, str) for each in self._jobs):
                self._settle_in(_SILENCE)
            self._on_rest()
        self._show()

    def _show(self) -> None:
        doing = self._turn.doing if self._turn else ""
        if not doing and (ids := dict.fromkeys(each.id for each in self._jobs.values())):
            doing = f"its work for {', '.join(ids)} runs in the background"
        self._member.note_doing(self, doing)


def _runs(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _commands_below(pid: int) -> set[psutil.Process]:
    """Agents give each command a session of its own, which their MCP and language servers lack."""
    found = set()
    with suppress(psutil.Error):
        for each in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error, OSError):
                is_a_command = os.getsid(each.pid) == each.pid and _runs(each)
                arguments = each.cmdline()[1:]
                has_no_script = all(word.startswith("-") for word in arguments)
                is_at_its_prompt = each.name() in _SHELLS and has_no_script and not each.children()
                is_ours = arguments == list(LAUNCHED_MCP_COMMAND[1:])
                if is_a_command and not (is_at_its_prompt or is_ours):
                    found.add(each)
    return found
