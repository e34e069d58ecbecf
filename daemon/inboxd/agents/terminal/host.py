"""The MCP server that an agent starts, under `init` or `launch`. It has a seat for each session.

So a session needs no process of ours but this one, and that ends with the agent. Codex's daemon
shares one among the threads of a folder, and OpenCode's service among its terminals.
"""

import math
import os
import shutil
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import TaskGroup

import inboxd
from inboxd.agents.calls import Call
from inboxd.agents.clients import CLIENTS
from inboxd.agents.clients.arguments import arguments_of_process
from inboxd.agents.clients.base import OpenSession
from inboxd.agents.launch.brief import STARTING, Brief
from inboxd.agents.mcp import AgentsServer, make_server
from inboxd.agents.terminal.folder import SessionFolder
from inboxd.agents.terminal.seat import Seat
from inboxd.agents.terminal.team import ProjectTeam
from inboxd.agents.terminal.waking import own_pane
from inboxd.journal import seat_notes
from inboxd.mailbox import projects, speakers
from inboxd.runtime.disk import save_private
from inboxd.runtime.log import safe_cause
from inboxd.runtime.processes import birth_of, has_a_screen_open, is_running, terminal_of
from inboxd.runtime.threads import in_abandonable_thread, in_thread, task_group
from inboxd.values.address import Address
from inboxd.values.lineage import RECEIPT

_LOOK_EVERY, _LOOK_EVERY_AT_FIRST = 1.0, 0.1
_SHOWN = ".shown"  # the end of a file's name; hook.py renews its time at each prompt
_TIDY_EVERY = 60.0
_EAGER_FOR = 15.0  # the first hook has nearly always run by then
_SEAT_PATIENCE = 5.0  # a tool's call may come just before its session is found


async def serve(
    agent: str, projects_file: str, launch_folder: str | None,
    settings_for: Callable[[str], inboxd.Settings], log_to: Callable[[str], None],
) -> None:  # fmt: skip
    """Until the agent closes our input, or tells us to end."""
    if agent not in CLIENTS:
        raise inboxd.UsageError(f"--agent: {agent!r} is not one of {', '.join(CLIENTS)}")
    host: Host
    if launch_folder:
        brief = Brief.read(Path(launch_folder))
        team = ProjectTeam(brief.me.team, None, brief.approver, settings_for(brief.me.team))
        log_to(f"{team.settings.state_dir}/logs/{brief.me}.log")
        host = LaunchHost(agent, Path(launch_folder), brief, team)
        server = make_server(
            brief.me, team.settings.where, launched=True, is_one_shot=brief.is_one_shot
        )
    else:
        ties = projects.read(projects_file)
        # A launched agent has a host already.
        if os.environ.get(CLIENTS[agent].launch_variable) or not (tie := ties.of(".")):
            await AgentsServer("inboxd", log_level="ERROR").run_stdio_async()
            return
        os.environ.update(tie.variables | {"INBOXD_THREAD": ""})
        speakers.become_a_host()
        team = ProjectTeam(tie.team, tie.person, tie.approvals_to, settings_for(tie.team))
        log_to(f"{team.settings.state_dir}/logs/{agent}@{tie.team}.log")
        host = Host(agent, Path(ties.sessions), ties.needs, team)
        server = make_server(host.who, team.settings.where, launched=True, take_name=host.take_name)
    has_ended = anyio.Event()

    async def at_a_signal() -> None:
        with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGHUP, signal.SIGINT) as signals:
            await anext(signals)
            host.scope.cancel()
            await has_ended.wait()
            os._exit(0)  # the thread that reads our input cannot be stopped

    async def run_the_host() -> None:
        await host.run()
        has_ended.set()

    async with task_group() as group:
        group.start_soon(run_the_host)
        group.start_soon(at_a_signal)
        await server.run_stdio_async()
        host.scope.cancel()
        await has_ended.wait()
        group.cancel_scope.cancel()


class Host:
    def __init__(self, agent: str, sessions: Path, needs: Sequence[str], team: ProjectTeam) -> None:
        self._kind, self._sessions, self._team = CLIENTS[agent], sessions, team
        self._notes = seat_notes.folder_in(team.settings.state_dir)
        self._needs = needs if self._kind.needs else ()
        self._pid, self._scout = os.getppid(), CLIENTS[agent]()
        self._seats: dict[str, Seat] = {}
        self._reporter = inboxd.Reporter("session", **team.settings.where)
        self._eager_until = anyio.current_time() + _EAGER_FOR
        self._has_heard_a_hook = False
        self.scope = anyio.CancelScope()

    async def who(self, meta: Mapping[str, Any]) -> Address:
        me, receipt = await (await self._seat_for(meta)).identity()
        RECEIPT.set(receipt)
        return me

    async def take_name(self, meta: Mapping[str, Any], name: str) -> Address:
        return await (await self._seat_for(meta)).take_name(name)

    async def _seat_for(self, meta: Mapping[str, Any]) -> Seat:
        thread = os.environ.get(self._kind.session_variable) or meta.get("threadId")
        key = projects.key_of(str(thread if self._kind.keys_by_thread else self._pid))
        named = {each for each in meta.values() if isinstance(each, str)}
        with anyio.move_on_after(_SEAT_PATIENCE):
            while True:
                for its_key, seat in self._seats.items():
                    if its_key == key or seat.conversations & named:
                        return seat
                await anyio.sleep(_LOOK_EVERY_AT_FIRST)
        raise inboxd.RefusedError(
            "this session is no member of the team: a one-shot run or a subagent is none, nor is a"
            " session whose hooks are off"
        )

    async def run(self) -> None:
        """Until `scope` is cancelled."""
        with self.scope, self._reporter:
            async with task_group() as group:
                group.start_soon(self._keep_tidy)
                while True:
                    cause = None
                    try:
                        await self._look(group)
                    except Exception as error:  # our trouble is never the agent's
                        cause = (
                            f"{self._kind.title} cannot join {self._team.name}: {safe_cause(error)}"
                        )
                    self._reporter.report(str(self._pid), cause or self._why_no_seat())
                    is_starting = (
                        not (self._seats or cause) and anyio.current_time() < self._eager_until
                    )
                    await anyio.sleep(_LOOK_EVERY_AT_FIRST if is_starting else _LOOK_EVERY)

    async def _keep_tidy(self) -> None:
        while True:
            await in_thread(self._tidy)
            await anyio.sleep(_TIDY_EVERY)

    async def _look(self, group: TaskGroup) -> None:
        self._seats = {key: seat for key, seat in self._seats.items() if not seat.has_ended}
        opened = await in_abandonable_thread(self._open_sessions)
        for session, title in opened or ():
            if seat := self._seats.get(key := projects.key_of(session)):
                await seat.follow(session, title)
            else:
                await self._seat(group, key, session, title, self._own_start)
        if opened is not None:
            for key in self._seats.keys() - {projects.key_of(each.session) for each in opened}:
                self._seats.pop(key).scope.cancel()
        if not (self._seats or self._kind.keys_by_thread):
            await self._take_over(group)
        for path, start in self._starts():
            self._has_heard_a_hook = True
            if seat := self._seats.get(path.stem):
                await seat.overhear(start)
            elif opened is None and self._is_attended(start):
                session, title = start.input.get("session_id", ""), start.input.get("session_title")
                await self._seat(group, path.stem, session, title, start)
            # The file is kept, since the next look may list its thread or find its screen drawn.
            elif opened is not None or anyio.current_time() < self._eager_until:
                continue
            path.unlink(missing_ok=True)

    async def _take_over(self, group: TaskGroup) -> None:
        """Seat the session that an earlier server of our agent had, once that server has ended."""
        note, us = seat_notes.of(folder := self._notes / str(self._pid)), os.getpid()
        if note and note.has_its_agent:
            if note.host_pid != us and is_running(note.host_pid):
                return
            replace(note, host_pid=us).save(folder)  # or its name would count as taken
            self._has_heard_a_hook, facts = True, note.facts
            start = Call(self._pid, note.env, facts)
            await self._seat(group, folder.name, facts["session_id"], facts["session_title"], start)

    def _open_sessions(self) -> list[OpenSession] | None:
        """Some agents keep several conversations open, each with a server of its own.

        They do not say which is on the screen, so it is taken to be the last that was begun or
        prompted. Any other is a member only until its turn has ended. Runs in a thread.
        """
        if not (own := self._own_start):
            return self._scout.open_sessions(os.getcwd())
        session, agent = own.input["session_id"], f"{self._pid} {birth_of(self._pid)}"
        stamp = self._sessions / f"{projects.key_of(session)}{_SHOWN}"
        stamps = {path: at for path, whose, at in _stamps_in(self._sessions) if whose == agent}
        if stamp not in stamps:
            if not (self._is_attended(own) and self._scout.has_shown(session)):
                return []
            save_private(str(stamp), agent.encode(), is_synced=False)
        is_shown = stamps.get(stamp, math.inf) >= max(stamps.values(), default=0)
        is_busy = any(each.is_busy for each in self._seats.values())
        return [OpenSession(session, None)] * (is_shown or is_busy)

    @property
    def _own_start(self) -> Call | None:
        """An agent that tells its server which conversation it serves needs no hook to join."""
        if not (session := os.environ.get(self._kind.session_variable)):
            return None
        facts = {"hook_event_name": "SessionStart", "session_id": session, "source": "clear"}
        return Call(self._pid, {}, facts | {"is_the_hosts": True})

    def _why_no_seat(self) -> str | None:
        """Only a hook tells us of a session, so one whose hooks are off would be missed unseen."""
        is_overdue = anyio.current_time() > self._eager_until
        if self._has_heard_a_hook or self._kind.keys_by_thread or not is_overdue:
            return None
        if not self._is_attended(Call(self._pid, os.environ, {})):
            self._has_heard_a_hook = True
            return None
        return (
            f"{self._kind.title} in {os.getcwd()} has run none of inboxd's hooks, and so has not"
            " joined its team; see whether a flag or a setting turns hooks off"
        )

    def _is_attended(self, start: Call) -> bool:
        return self._scout.is_attended(start, arguments_of_process(self._pid) or ())

    async def _seat(
        self, group: TaskGroup, key: str, session: str, title: str | None, start: Call | None
    ) -> None:
        client = self._kind()
        plan = client.plan_in_project(None if start else session)
        can_type = plan.shows_its_session and not plan.can_be_woken
        pane = (
            await in_thread(lambda: own_pane(terminal_of(self._pid) or "none"))
            if can_type
            else None
        )
        folder = SessionFolder(self._sessions / key, self._needs, {})
        seat = Seat(folder, client, plan, pane, self._team, None)
        await group.start(seat.run, session, title, start)
        self._seats[key] = seat

    def _starts(self) -> Iterator[tuple[Path, Call]]:
        """The starts of our agent's sessions in our folder, which found nobody listening."""
        for path in self._sessions.glob("*.start"):
            if start := _read_start(path):
                folder = os.path.realpath(start.input.get("cwd") or "/")
                if path.stem == str(self._pid) or (start.pid, folder) == (self._pid, os.getcwd()):
                    yield path, start

    def _tidy(self) -> None:
        """Remove what agents that have ended left behind."""
        for path in self._sessions.glob("*"):
            start = _read_start(path) if path.suffix == ".start" else None
            if start and not is_running(start.pid):
                path.unlink(missing_ok=True)
            elif path.name.isdecimal() and len(path.name) < 10 and not is_running(int(path.name)):
                shutil.rmtree(path, ignore_errors=True)
        for path, whose, _ in _stamps_in(self._sessions):
            if whose != f"{(pid := int(whose.split()[0]))} {birth_of(pid)}":
                path.unlink(missing_ok=True)
        seat_notes.remove_the_ended(self._notes)
        self._team.tidy()


class LaunchHost(Host):
    """It has one seat, from its start, since some agents run no hook before their first prompt.

    A teammate or a nested run inherits our set-up, and starts a host too. That one only has tools.
    """

    def __init__(self, agent: str, folder: Path, brief: Brief, team: ProjectTeam) -> None:
        super().__init__(agent, folder, brief.needs, team)
        self._brief, self._has_heard_a_hook = brief, True

    @property
    def _is_an_errand(self) -> bool:
        """A wrapper script may make a one-shot run before the person's session."""
        is_piped = self._brief.has_a_terminal and has_a_screen_open(self._pid) is False
        is_one_shot = self._scout.is_one_shot(arguments_of_process(self._pid) or ())
        return not self._brief.is_one_shot and (is_piped or is_one_shot)

    async def _look(self, group: TaskGroup) -> None:
        key = str(self._pid)
        if not self._seats and (note := self._vacancy()):
            brief, client = self._brief, self._kind()
            plan = client.plan_in_launch(self._sessions, brief.is_one_shot)
            plan.is_one_shot = brief.is_one_shot
            folder = SessionFolder(
                self._sessions / key, self._needs, brief.files_in(self._sessions)
            )
            seat = Seat(folder, client, plan, brief.pane, self._team, brief)
            # An agent that has only restarted its MCP server does not say again that it has begun.
            facts = note.facts if note.agent_pid == self._pid else {}
            start = self._own_start or (Call(self._pid, note.env, facts) if facts else None)
            await group.start(seat.run, start.input["session_id"] if start else "", None, start)
            self._seats[key] = seat
            (self._sessions / STARTING).unlink(missing_ok=True)
        path = self._sessions / f"{key}.start"
        if self._seats and (start := _read_start(path)):
            await self._seats[key].overhear(start)
            path.unlink(missing_ok=True)

    def _vacancy(self) -> seat_notes.SeatNote | None:
        """The launch's note, if our agent is the member and has no other host.

        Some agents restart themselves, so once the first process has gone the next takes its place.
        """
        if not self._brief.is_running:  # a teammate in a pane of its own has outlived the launch
            return None
        if self._is_an_errand or not (note := seat_notes.of(self._notes / str(self._brief.pid))):
            return None
        is_another_agents = note.host_pid and note.has_its_agent and note.agent_pid != self._pid
        has_another_host = note.host_pid and birth_of(note.host_pid)
        return None if is_another_agents or has_another_host else note

    def _tidy(self) -> None:
        seat_notes.remove_the_ended(self._notes)


def _stamps_in(sessions: Path) -> Iterator[tuple[Path, str, float]]:
    """Each conversation's file, its agent's process, and when it last came to the screen."""
    for path in sessions.glob(f"*{_SHOWN}"):
        with suppress(OSError):
            if whose := path.read_text():
                yield path, whose, path.stat().st_mtime


def _read_start(path: Path) -> Call | None:
    with suppress(OSError, ValueError):
        head, _, payload = path.read_bytes().partition(b"\0\0")
        return Call.decode(head, payload.removesuffix(b"\0"))
    return None
