"""One launch: joining the team, writing the agent's files, and running it until it exits."""

import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import anyio

import inboxd
from inboxd.agents.clients.base import LAUNCHED_MCP_COMMAND, Client, Launch, Plan, variables_of
from inboxd.agents.courier import Courier, Reach
from inboxd.agents.folder import SessionFolder, new_launch_path, remove_earlier_launches
from inboxd.agents.member import Member, hold_mail
from inboxd.agents.names import Holder, Names
from inboxd.agents.parcels import PRIMER
from inboxd.agents.waking import Waker, own_pane
from inboxd.mailbox import lookup, speakers
from inboxd.runtime.disk import naming
from inboxd.runtime.processes import birth_of
from inboxd.runtime.terminal import Terminal
from inboxd.runtime.threads import in_thread, task_group
from inboxd.values.address import Address, Inbox
from inboxd.values.text import one_line

_PASSED_ON = (signal.SIGTERM, signal.SIGHUP)
_FROM_THE_TERMINAL = (signal.SIGINT, signal.SIGQUIT)  # the terminal sends these to the agent too
_TO_START, _TO_END = 30.0, 10.0
# A shell script that runs a server, and ends it once nobody holds the pipe on its input. The
# launcher and the agent both hold that pipe, so the server ends with the last, even after a kill.
_WHILE_THE_PIPE_IS_HELD = 'exec 3<&0; (read -r _ <&3; kill -TERM -$$) & exec "$@" </dev/null 3<&-'


class Launcher:
    """Runs the agent as its child, and the member's courier for as long as the agent lives."""

    def __init__(
        self, name: str, client: Client, me: Address, approver: str | None,
        settings: inboxd.Settings, say: Callable[[str], None],
    ) -> None:  # fmt: skip
        if not (program := shutil.which(name)):
            raise inboxd.NotFoundError(f"{name!r} is not on the PATH: install {client.title} first")
        self._program, self._client, self._me, self._approver = program, client, me, approver
        self._settings, self._say = settings, say
        self._where = settings.where
        self._pane, self._terminal = own_pane(), Terminal()
        self._folder = SessionFolder(new_launch_path(settings.state_dir, str(me)), client.needs)
        self._names = Names(settings.state_dir, me.team)

    def plan(self, args: Sequence[str], shared: dict[str, str]) -> tuple[Launch, Plan]:
        settings = self._settings
        variables = shared | variables_of(str(self._me), settings)
        variables[speakers.SESSION_VARIABLE] = str(os.getpid())
        primer = PRIMER.format(**self._me._asdict())
        launch = Launch(
            self._program,
            args,
            self._folder.path,
            LAUNCHED_MCP_COMMAND,
            variables,
            primer,
            bool(self._approver),
        )
        plan = self._client.plan(launch)
        plan.variables = variables | plan.variables
        plan.is_one_shot = self._client.is_one_shot(args)
        if not (plan.can_be_woken or plan.is_one_shot or self._pane):
            plan.notes.append(
                f"{self._client.title} can be woken here only inside tmux, so mail that comes"
                " while it is idle waits for your next prompt."
            )
        if self._approver:
            plan.notes.append(
                f"Permission dialogs are copied to {self._approver}. Whoever can write to the"
                " team's folder can approve them."
            )
        return launch, plan

    def _inbox(self) -> Inbox:
        return Inbox(*lookup.find_team(self._settings.roots, self._me.team), self._me.member)

    def join(self) -> None:
        member, team = self._me
        try:
            listed = inboxd.show_team(team, **self._where).members
        except inboxd.NotFoundError:
            with suppress(inboxd.RefusedError):  # another launch was quicker
                made = inboxd.create_team(team, member, **self._where)
                self._say(f"Made the team {team} in {made.root}, with {member} as its leader.")
            listed = inboxd.show_team(team, **self._where).members
        speakers.adopt(inbox := self._inbox())
        if self._approver:
            speakers.require_may_approve(inbox._replace(member=self._approver))
        for name in filter(None, (member, self._approver)):
            if name not in listed:
                inboxd.join_team(f"{name}@{team}", **self._where)
                self._say(f"Added {name} to the team {team}.")

    async def run(self, args: Sequence[str], rate_limit: int | None, max_hops: int | None) -> int:
        me, client, folder = self._me, self._client, self._folder
        async with AsyncExitStack() as stack:
            inbox = await hold_mail(stack, me, self._where, rate_limit, max_hops)
            remove_earlier_launches(folder.path)
            await stack.enter_async_context(folder.made())
            reporter = stack.enter_context(inboxd.Reporter("launcher", **self._where))
            async with task_group() as group:
                group.start_soon(self._note_version)
                launch, plan = await in_thread(partial(self.plan, args, inbox.share()))
            for path in folder.write(plan.files):
                self._say(f"Wrote {path}, which does nothing outside a launch.")
            for note in plan.notes:
                self._say(note)
            waker = Waker(client, plan, self._pane)
            courier = Courier(
                client.traits,
                launch.primer,
                is_one_shot=plan.is_one_shot,
                slows_chatter=rate_limit is None,
            )
            member = Member(
                me, inbox, courier, client, waker, folder, reporter, self._settings, self._approver,
                is_one_shot=plan.is_one_shot,
            )  # fmt: skip
            us, receipt = os.getpid(), plan.variables["INBOXD_RECEIPT"]
            stack.callback(member.vacate)
            member.runs_as(speakers.Ancestor(self._inbox(), us, birth_of(us), str(us), receipt))
            member.driver.on_session = self._note_session
            await member.stage_the_unread()
            env = os.environ | plan.variables
            held = stack.enter_context(_server_of(plan, env, folder.path / "server.log"))
            async with task_group() as group:
                group.start_soon(member.run, self._say, partial(folder.serve, member.board.serve))
                status = await _run_in_terminal(plan, env, held, self._terminal)
                group.cancel_scope.cancel()
            await member.driver.update(agent_has_exited=True)
        self._report(plan, courier, waker, status)
        return status

    def resuming(self) -> list[str]:
        """Go to the folder of the member's last conversation, and return what resumes that."""
        holder = self._names.read().get(self._me.member)
        if not (holder and holder.session):
            raise inboxd.NotFoundError(f"{self._me} has had no session to resume")
        if holder.agent != self._client.name:
            raise inboxd.RefusedError(f"the last session of {self._me} was one of {holder.agent}")
        if not os.path.isdir(holder.folder):
            raise inboxd.FileError(
                f"cannot resume in {holder.folder}, which has gone; put it back, or leave out"
                " --resume for a new conversation that gets the same mail"
            )
        with naming(holder.folder, "resume in"):
            os.chdir(holder.folder)
        os.environ["PWD"] = holder.folder
        return self._client.resuming(holder.session)

    def refuse_to_resume_another(self, args: Sequence[str]) -> None:
        here = {
            name: holder.at
            for name, holder in self._names.read().items()
            if holder.session and (holder.agent, holder.folder) == (self._client.name, os.getcwd())
        }
        latest = max(here, key=here.__getitem__, default=self._me.member)
        if self._client.resumes_the_latest(args) and latest != self._me.member:
            raise inboxd.RefusedError(
                f"the latest session in this folder is that of {latest}: to resume the one of"
                f" {self._me.member}, put --resume before the --"
            )

    async def _note_session(self, session: str) -> None:
        name = self._me.member
        with suppress(inboxd.FileError):  # it can then not be resumed by name
            is_role = (known := self._names.read().get(name)) is None or known.is_role
            holder = Holder(self._client.name, session, os.getcwd(), is_role)
            await in_thread(partial(self._names.note, name, holder))

    async def _note_version(self) -> None:
        with anyio.move_on_after(15), suppress(OSError):
            shown = await anyio.run_process(
                [self._program, "--version"], stdin=subprocess.DEVNULL, check=False
            )
            found, tried = re.search(rb"\d+(\.\d+)+", shown.stdout), self._client.tried
            if found and _numbers(version := found[0].decode()) != _numbers(tried):
                age = "newer" if _numbers(version) > _numbers(tried) else "older"
                self._say(
                    f"{self._client.title} {version} is {age} than {tried}, which inboxd was tried"
                    " with. If mail does not arrive, `inboxd why ID` says how far it got."
                )

    def _report(self, plan: Plan, courier: Courier, waker: Waker, status: int) -> None:
        """Tell the user what did not work, now that the screen is no longer the agent's."""
        title, hooks_ran = self._client.title, courier.has_heard_a_hook
        was_wakeable = waker.reach is not Reach.NEVER or waker.has_had_monitor
        if hooks_ran and not (was_wakeable or plan.is_one_shot):
            self._say(f"{title} could not be woken, so idle mail waited; inside tmux it can be.")
        if courier.ledger.gives_proof is False:
            self._say(
                f"{title} gave no proof of delivery, so mail was marked read when its turn ended."
            )
        if not hooks_ran and courier.ledger.staged:
            failed = f"ended with status {status} and " if status else ""
            self._say(
                f"{title} {failed}ran none of inboxd's hooks, so the mail for {self._me} is unread."
            )


def _numbers(version: str) -> list[int]:
    return [int(number) for number in version.split(".")]


@contextmanager
def _server_of(plan: Plan, env: Mapping[str, str], log: Path) -> Iterator[tuple[int, ...]]:
    """Run the plan's server. Yields the pipe for the agent to hold, in case we are killed."""
    if not plan.server:
        yield ()
        return
    with ExitStack() as stack:
        with naming(str(log), "write"):
            output = stack.enter_context(log.open("wb"))
        server = subprocess.Popen(
            ["/bin/sh", "-c", _WHILE_THE_PIPE_IS_HELD, "sh", *plan.server],
            env=env, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True,
        )  # fmt: skip
        assert server.stdin
        stack.enter_context(server.stdin)
        stack.callback(_end_server, server)
        deadline = time.monotonic() + _TO_START
        while not plan.is_up():
            if server.poll() is not None or time.monotonic() > deadline:
                said = one_line(log.read_text(errors="replace"), 500)
                raise inboxd.InboxdError(f"{plan.server[0]} did not start its server: {said}")
            time.sleep(0.02)
        yield (server.stdin.fileno(),)


def _end_server(server: subprocess.Popen[bytes]) -> None:
    """Until it has gone, Codex will not let the next launch resume its conversation."""
    _end_group(server.pid)
    with suppress(subprocess.TimeoutExpired):
        server.wait(_TO_END)


def _end_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group that has exited
        os.killpg(leader, signal.SIGTERM)


async def _run_in_terminal(
    plan: Plan, env: Mapping[str, str], held: tuple[int, ...], terminal: Terminal
) -> int:
    """Run the agent as if the shell had started it, and return its status as a shell would."""
    # A signal that we ignore, as under nohup, is left alone, so that the agent ignores it too.
    caught = (
        s for s in (*_PASSED_ON, *_FROM_THE_TERMINAL) if signal.getsignal(s) != signal.SIG_IGN
    )
    with anyio.open_signal_receiver(signal.SIGCHLD, *caught) as signals, terminal.watched():
        try:
            agent = subprocess.Popen(plan.argv, env=env, pass_fds=held)
        except OSError as error:
            raise inboxd.InboxdError(f"cannot run {plan.argv[0]}: {error.strerror}") from None
        async for number in signals:
            if number in _PASSED_ON:
                os.kill(agent.pid, number)
            pid, status = os.waitpid(agent.pid, os.WNOHANG | os.WUNTRACED)
            if pid and not os.WIFSTOPPED(status):
                break
            if pid and os.WSTOPSIG(status) == signal.SIGSTOP and os.isatty(0):
                # On Ctrl-Z some agents stop only themselves, and the shell waits until we stop too.
                os.kill(os.getpid(), signal.SIGTSTP)
    # We have read flags left to write, and a second Ctrl-C must not stop that.
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    agent.returncode = code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code
