"""One launch: joining the team, setting a host up for this run, and becoming the agent."""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

import anyio

import inboxd
from inboxd.agents.clients.base import MCP_COMMAND, Client, Launch, Plan, variables_of, version_of
from inboxd.agents.launch import brief
from inboxd.agents.launch.brief import Brief
from inboxd.agents.names import Names
from inboxd.agents.terminal.folder import make_private, write_if_changed
from inboxd.agents.terminal.member import NameInUseError, hold_mail
from inboxd.agents.terminal.waking import own_pane
from inboxd.journal import seat_notes
from inboxd.journal.locks import exclusively
from inboxd.mailbox import lookup, receipts, speakers
from inboxd.runtime.disk import naming
from inboxd.runtime.processes import birth_of
from inboxd.values.address import Address, Inbox
from inboxd.values.text import one_line

_TO_START = 30.0
_EARLIER_HOST_ENDS_WITHIN = 5.0
# Ends a server's process group once the agent has ended, even by a kill. A pipe could not tell it,
# since an agent may close the descriptors that it inherits.
_GUARD = """
import os, sys, time
while os.getppid() == int(sys.argv[1]):
    time.sleep(0.2)
os.killpg(int(sys.argv[2]), 15)
"""


class Launcher:
    def __init__(
        self, name: str, client: Client, me: Address, approver: str | None,
        settings: inboxd.Settings, say: Callable[[str], None],
    ) -> None:  # fmt: skip
        if not (program := shutil.which(name)):
            raise inboxd.NotFoundError(f"{name!r} is not on the PATH: install {client.title} first")
        self._program, self._client, self._me, self._approver = program, client, me, approver
        self._settings, self._say = settings, say
        self._where = settings.where
        self._pane = own_pane()
        self._folder = brief.new_folder(settings.state_dir, str(me))
        self._receipt = receipts.new_receipt(settings.state_dir)
        self._names = Names(settings.state_dir, me.team)

    def plan(self, args: Sequence[str]) -> Plan:
        client = self._client
        variables = variables_of(str(self._me), self._settings) | {
            "INBOXD_RECEIPT": self._receipt,
            "INBOXD_THREAD": "",
            speakers.SESSION_VARIABLE: str(os.getpid()),
        }
        variables |= {"TMUX": os.environ["TMUX"]} if self._pane and "TMUX" in os.environ else {}
        host = [*MCP_COMMAND, "--agent", client.name, "--brief", str(self._folder)]
        plan = client.plan(
            Launch(self._program, args, self._folder, host, variables, bool(self._approver))
        )
        plan.variables = variables | plan.variables
        plan.is_one_shot = client.is_one_shot(args)
        if not (plan.can_be_woken or plan.is_one_shot or self._pane):
            plan.notes.append(
                f"{client.title} can be woken here only inside tmux, so mail that comes while it"
                " is idle waits for your next prompt."
            )
        if self._approver:
            plan.notes.append(f"Its dialogs are copied to {self._approver}.")
        return plan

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
        speakers.adopt_for_an_agent(inbox := self._inbox())
        if self._approver:
            speakers.require_may_approve(inbox._replace(member=self._approver))
        for name in filter(None, (member, self._approver)):
            if name not in listed:
                inboxd.join_team(f"{name}@{team}", **self._where)
                self._say(f"Added {name} to the team {team}.")

    def become_the_agent(
        self, args: Sequence[str], rate_limit: int | None, max_hops: int | None
    ) -> NoReturn:
        make_private(self._folder)
        try:
            # Without the lock, two launches at one moment would both find the name free.
            with exclusively(brief.lock_for(self._folder)):
                plan, env = self._set_up(args, rate_limit, max_hops)
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and so would it
                signal.signal(number, signal.SIG_DFL)
            with naming(plan.argv[0], "run"):
                os.execve(plan.argv[0], plan.argv, env)
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _set_up(
        self, args: Sequence[str], rate_limit: int | None, max_hops: int | None
    ) -> tuple[Plan, dict[str, str]]:
        """Returns the plan, and the agent's variables."""
        with ThreadPoolExecutor() as beside:  # each of these takes an agent a second or two
            version = beside.submit(version_of, self._program)
            anyio.run(self._require_a_free_name)
            plan = self.plan(args)
        for note in (*self._notes_on(version.result()), *plan.notes):
            self._say(note)
        us, folder = os.getpid(), self._folder
        own_files = {str(p): each for p, each in plan.files.items() if p.is_relative_to(folder)}
        told = Brief(
            self._inbox().root, str(self._me), us, birth_of(us), self._receipt, plan.is_one_shot,
            os.isatty(0), self._approver, rate_limit, max_hops, self._pane, own_files,
            self._client.needs,
        )  # fmt: skip
        brief.remove_the_ended(folder)
        starting = {folder / brief.STARTING: ""} if plan.is_one_shot else {}
        for path, content in (plan.files | told.files_in(folder) | starting).items():
            if write_if_changed(path, content) and not path.is_relative_to(folder):
                self._say(f"Wrote {path}, which does nothing outside a launch.")
        env = os.environ | plan.variables
        if plan.server:
            server = _start_server(plan, env, folder / "server.log")
            told = told._replace(server=(server, birth_of(server)))
            write_if_changed(folder / brief.FILE_NAME, told._asdict())
        self._make_known(told)
        return plan, env

    async def _require_a_free_name(self) -> None:
        """This also has mail queued from now on, so that `why` can tell of it before the host."""
        if earlier := brief.running_as_the_same_member(self._folder):
            raise inboxd.RefusedError(
                f"{self._me} is launched already, by process {earlier.pid}; use another name"
            )
        deadline = time.monotonic() + _EARLIER_HOST_ENDS_WITHIN
        while True:
            try:
                async with AsyncExitStack() as stack:
                    await hold_mail(stack, self._me, self._settings)
                    return
            except NameInUseError:
                if time.monotonic() > deadline:
                    raise

    def _make_known(self, told: Brief) -> None:
        """Until its host runs, `status` and the agent's shell learn of the agent from these."""
        inbox, sessions = told.inbox, seat_notes.folder_in(self._settings.state_dir)
        speakers.mark_agent(inbox)
        if self._approver:
            speakers.mark_person(inbox._replace(member=self._approver))
        speakers.Ancestor(inbox, told.pid, told.birth, str(told.pid), told.receipt).save()
        title = self._client.title
        note = seat_notes.SeatNote(told.address, title, told.pid, told.birth, 0, {}, {}, inbox.root)
        note.save(sessions / str(told.pid))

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

    def _notes_on(self, version: str | None) -> list[str]:
        if not version or version == (tried := self._client.tried_like(version)):
            return []
        return [
            f"This is {self._client.title} {version}, and inboxd was tried with"
            f" {tried or self._client.tried}. If mail does not arrive, `inboxd why ID` says how far"
            " it got."
        ]


def _start_server(plan: Plan, env: Mapping[str, str], log: Path) -> int:
    """It runs for as long as this process, which is to become the agent. Returns its id."""
    assert plan.server
    with naming(str(log), "write"), log.open("wb") as output:
        start = partial(
            subprocess.Popen, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output,
            start_new_session=True,
        )  # fmt: skip
        server = start(plan.server)
        start([sys.executable, "-I", "-S", "-c", _GUARD, str(os.getpid()), str(server.pid)])
    deadline = time.monotonic() + _TO_START
    while not plan.is_up():
        if server.poll() is not None or time.monotonic() > deadline:
            said = one_line(log.read_text(errors="replace"), 500)
            raise inboxd.InboxdError(f"{plan.server[0]} did not start its server: {said}")
        time.sleep(0.02)
    return server.pid
