"""What inboxd needs to know of a coding agent. Each of the other modules here fills this in."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from inboxd import ConfigError, Event, Settings
from inboxd.agents.approvals import Approvals
from inboxd.agents.calls import Call, Json
from inboxd.agents.terminal.courier import Courier, Moment, RowKind
from inboxd.runtime.processes import has_a_screen_open
from inboxd.values.protocol import note_of

# We pre-approve this MCP server's tools, so it must not be `inboxd`, which a user may have set up.
SERVER_NAME = "inboxd-mail"
TEAM_SERVER_NAME = "inboxd-team"  # where a launch's server and a project's would clash
# Not the name that `init` uses, since an agent keeps only one of two servers with the same name.
MEMBER_SERVER_NAME = "inboxd-member"  # for an agent with no terminal
SOCKET_NAME = "socket"
HOOK_NEEDS = (sys.executable, str(Path(__file__).parents[1] / "launch/hook.py"))
# -P keeps a project's own `inboxd` folder, which its agent can write, off the path.
MCP_COMMAND = (sys.executable, "-P", "-m", "inboxd", "mcp")
LAUNCHED_MCP_COMMAND = (*MCP_COMMAND, "--launched")
_PLUGINS = Path(__file__).with_name("plugins")
_STRING_OR_COMMENT = r'(?s)("(?:\\.|[^"\\])*")|//[^\n]*|/\*.*?\*/'


def variables_of(me: str, settings: Settings) -> dict[str, str]:
    """With these, an agent's shell and its MCP server act as the member."""
    return {
        "INBOXD_AS": me,
        "INBOXD_ROOT": os.pathsep.join(settings.roots),
        "INBOXD_STATE_DIR": settings.state_dir,
        **({"INBOXD_CONFIG": settings.config} if settings.config else {}),
    }


def plugin_files(agent: str, folder: Path, **settings: object) -> dict[Path, str | Json]:
    """An agent's JavaScript, the core that all of them share, and the settings that it imports."""
    sources = _PLUGINS / "seat.js", *sorted((_PLUGINS / agent).glob("*js"))
    copies: dict[Path, str | Json] = {folder / each.name: each.read_text() for each in sources}
    return copies | {folder / "settings.js": f"export default {json.dumps(settings, indent=2)}\n"}


def version_of(program: str) -> str | None:
    """None if the agent does not say."""
    with suppress(OSError, subprocess.SubprocessError):
        shown = subprocess.run(
            [program, "--version"], stdin=subprocess.DEVNULL, capture_output=True, timeout=15
        )
        if found := re.search(rb"\d+(\.\d+)+", shown.stdout):
            return found[0].decode()
    return None


def hook_command(*args: str) -> str:
    """`exec` makes the agent the hook's parent, by which we tell it from a nested run.

    It succeeds after an uninstall too, since agents refuse a prompt whose hook has failed.
    """
    python, script = map(shlex.quote, HOOK_NEEDS)
    run = f"exec {python} -I -S {script} {shlex.join(args)}"
    return f"test -x {python} && test -r {script} && {run}; exit 0"


@dataclass(frozen=True)
class Launch:
    """The facts of one launch, from which a client makes its plan."""

    program: str
    args: Sequence[str]
    folder: Path  # for this launch's files, and its session's socket
    mcp_command: Sequence[str]
    variables: Mapping[str, str]  # for the agent, and so for its shell and its MCP server
    relays_approvals: bool = False

    @property
    def hook_command(self) -> str:
        return hook_command(str(self.folder), "PPID")

    @property
    def mcp_server(self) -> Json:
        command, *args = self.mcp_command
        return {"command": command, "args": args, "env": dict(self.variables)}


@dataclass
class Plan:
    """What to write and run, so that the agent starts with our hooks and tools."""

    argv: list[str]
    variables: dict[str, str] = field(default_factory=dict)
    files: dict[Path, str | Json] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # for the user, at the start
    server: list[str] | None = None  # a command to run beside the agent
    is_up: Callable[[], bool] = lambda: True  # the agent starts once this says the server is up
    is_one_shot: bool = False  # the launcher sets it, from `Client.is_one_shot`
    can_be_woken: bool = True  # without typing into its tmux pane
    shows_its_session: bool = True  # on the terminal of its MCP server's parent, so we may type


@dataclass(frozen=True)
class Site:
    """The facts from which a client sets its agent up for good."""

    program: str | None  # None if it is not on the PATH just now
    sessions: str  # the folder in which each running session has a socket
    host_command: Sequence[str]  # the MCP server, which hosts the sessions' couriers
    worktrees: Sequence[str]  # of one project, its main one first; or else of all projects
    relays_approvals: bool
    planned_text: Callable[[Path], str | None]  # of a file, with the changes so far
    planned_keys: Callable[[Path], Json]
    found_keys: Callable[[Path], Json]  # as the file is on disk

    @property
    def mcp_server(self) -> Json:
        command, *args = self.host_command
        return {"command": command, "args": args}


class FileChange(NamedTuple):
    """A file of our own with its `content`, or else the `keys` that we add to one of the user's."""

    path: Path
    content: str | Json | None = None
    keys: Json | None = None
    otherwise: str = ""  # if the agent can do without this change, what the user should know then
    is_a_repair: bool = False  # the keys are the user's, so they stay after `--undo`


class Hindrance(NamedTuple):
    """Why an agent that is set up would not work as it should."""

    problem: str  # follows the agent's title in a sentence
    remedy: str


def hooks_turned_off(setting: str, path: Path) -> Hindrance:
    return Hindrance(f"will not run inboxd's hooks, since {path} has {setting}", "Take that out.")


def table_at(keys: object, *names: str) -> Json:
    """What is under these nested keys, if it is a table."""
    for name in names:
        keys = keys.get(name) if isinstance(keys, dict) else None
    return keys if isinstance(keys, dict) else {}


def setting_in(paths: Sequence[Path], *names: str) -> tuple[Any, Path]:
    """The value from the first of these JSON files that has it, and that file; or else None.

    Gemini CLI and Qwen Code allow comments in theirs.
    """
    for path in paths:
        with suppress(OSError, ValueError, LookupError):
            text = re.sub(
                _STRING_OR_COMMENT, lambda found: found[1] or "", path.read_text("utf-8-sig")
            )
            return table_at(json.loads(text), *names[:-1])[names[-1]], path
    return None, Path()


class Answered(Enum):
    """How a dialog can be given the approver's answer."""

    IN_ITS_WINDOW = auto()  # and in no other way
    BY_A_CALLER = auto()  # the hook or the plugin that tells of it waits for `Client.decide`
    BY_THE_CLIENT = auto()  # through `Client.answer_dialog`


class Dialog(NamedTuple):
    tool: str = ""  # empty if the agent does not say what it asks
    input: object = None
    answered: Answered = Answered.IN_ITS_WINDOW


def decision_of(verdict: Event | None, **if_allowed: object) -> Json | None:
    """The answer to a PermissionRequest, in Claude Code's form, which our plugins take too."""
    if not verdict:
        return None
    reason = f"{verdict.sender} refused this: {note_of(verdict) or 'no reason was given'}"
    refusal = {"behavior": "deny", "message": reason}
    return as_decision({"behavior": "allow", **if_allowed} if verdict.approved else refusal)


def as_decision(decision: Mapping[str, object]) -> Json:
    return {"hookSpecificOutput": {"hookEventName": "PermissionRequest", "decision": decision}}


class OpenSession(NamedTuple):
    """A conversation that a person has open, by the word of its agent's server."""

    session: str
    title: str | None


def hooks_for(command: str, names: Sequence[str]) -> Json:
    return {name: [{"hooks": [{"type": "command", "command": command}]}] for name in names}


def post_to_socket(path: str, *frames: Json) -> None:
    """Claude Code and Qwen Code both take messages as lines of JSON."""
    with socket.socket(socket.AF_UNIX) as agent:
        agent.settimeout(5)
        agent.connect(path)
        agent.sendall("".join(json.dumps(frame) + "\n" for frame in frames).encode())


def merged(theirs: str | bytes, source: str, ours: Json) -> Json:
    """The user's JSON settings with ours added, for where ours would otherwise replace them."""
    try:
        return _added(json.loads(theirs), ours)
    except (ValueError, TypeError, AttributeError) as error:
        raise ConfigError(
            f"{source}: inboxd can add only to a plain JSON object: {error}"
        ) from None


def _added(theirs: Json, ours: Json) -> Json:
    both = theirs | ours
    for key in theirs.keys() & ours.keys() - {SERVER_NAME}:
        is_list = isinstance(ours[key], list)
        both[key] = theirs[key] + ours[key] if is_list else _added(theirs[key], ours[key])
    return both


class Program(NamedTuple):
    """How an agent is run with no terminal, to speak the Agent Client Protocol."""

    name: str
    argv: Sequence[str]
    package: str | None = None  # on npm
    login: str = "log in to it in a terminal"
    asking_mode: str | None = None
    variables: Mapping[str, str] = {}
    agent_variable: str | None = None  # tells an adapter where the agent itself is
    # For one with no `asking_mode`. It is given the agent's command, environment and folder.
    asking_variables: Callable[[str, Mapping[str, str], str], Awaitable[Json]] | None = None
    session_keys: Mapping[str, Any] = {}  # for the `_meta` of a new conversation
    reports_its_jobs: bool = False
    is_notice: Callable[[Json], bool] = lambda _: False  # a chunk that is not the model's words
    # For an agent that says so where another would put the model's own arguments.
    calls_our_tool: Callable[[Json], bool] = lambda _: False
    gives_asides_no_id: bool = False  # its own warnings and errors, unlike the model's words

    def missing(self, env: Mapping[str, str], cwd: str) -> str | None:
        if not os.path.isdir(cwd):
            return f"the folder {cwd} does not exist"
        if shutil.which(command := self.argv[0], path=env.get("PATH")):
            return None
        if "/" in command:
            return f"{command} does not exist, or is not executable"
        mend = f"npm install -g {self.package}" if self.package else "install it"
        return f"{command!r} is not on the PATH; to mend that: {mend}"

    def environment(self, env: Mapping[str, str]) -> dict[str, str]:
        """An adapter brings its own copy of the agent, but the user's is the one they expect."""
        installed = self.agent_variable and shutil.which(self.name, path=env.get("PATH"))
        agent = {self.agent_variable: installed} if self.agent_variable and installed else {}
        return {**self.variables, **agent, **env}


class UnknownScreenError(Exception):
    """The agent does not say which conversation it shows, so only typing can wake the right one."""


class Client:
    """How to set up, understand and wake one coding agent. Each session has its own."""

    name: ClassVar[str]  # of its command
    title: ClassVar[str]
    tried: ClassVar[str]  # the newest version that scripts/check-agents has run
    moments: ClassVar[Mapping[str, Moment]]  # by `Call.name`
    acp: ClassVar[Program | None] = None
    courier: ClassVar[type[Courier]] = Courier
    tool_prefix = ""  # what its model sees before the name of each tool of ours
    # The variables that say where its settings and its login are. A service is given them, so none
    # may hold a secret.
    path_variables: ClassVar[Sequence[str]] = ()
    plain_variables: ClassVar[Sequence[str]] = ()
    launch_variable: ClassVar[str] = "INBOXD_RECEIPT"  # shows its MCP server that it was launched
    wakes_by_monitor: ClassVar[bool] = False  # its plugin keeps a call open, for wakes
    needs: ClassVar[Sequence[str]] = HOOK_NEEDS  # the installed files through which it calls us
    keys_by_thread: ClassVar[bool] = False  # its sessions share a process, and go by thread id
    # Its MCP server serves one conversation, whose id is in this variable.
    session_variable: ClassVar[str] = ""
    wake_obstacle: ClassVar[str] = "its connection to inboxd has gone"  # why `wake` fails
    wake_refusal = ""  # when it is known to take a wake and start no turn
    is_set_up_for_the_user: ClassVar[bool] = True  # `set_up_user` gives it files
    follows_worktrees: ClassVar[bool] = False  # it takes a new one for part of the main one
    kind_of_a_rewrite: ClassVar = RowKind.REWIND  # what it means when its transcript gets shorter
    can_be_launched: ClassVar[bool] = True  # `plan` sets it up for one run
    advice: ClassVar[str] = ""  # what `init` tells the user of it

    def tried_like(self, version: str) -> str | None:
        """The tried version with the same first number. None means that we cannot serve it."""
        return self.tried if version.partition(".")[0] == self.tried.partition(".")[0] else None

    def is_one_shot(self, args: Sequence[str]) -> bool:
        """Whether these arguments ask for a run with no person at its prompt."""
        raise NotImplementedError

    def plan(self, launch: Launch) -> Plan:
        raise NotImplementedError

    @staticmethod
    def home(env: Mapping[str, str]) -> Path:
        """The folder of the agent's own settings, when it is started with these variables."""
        raise NotImplementedError

    def files_of_a_launch(self) -> list[Path]:
        """The files that `plan` leaves in the agent's own folder."""
        return []

    def repaired(self, path: Path, text: str) -> str:
        """A file that `init` changes, without any harm that an earlier release did to it."""
        return text

    def set_up_user(self, site: Site, home: Path) -> list[FileChange]:
        """What all of the user's projects share. It must do nothing outside `site.worktrees`."""
        return []

    def set_up_project(self, site: Site) -> list[FileChange]:
        """If this raises an InboxdError, the agent is left untouched, and the user is told why.

        The error's text follows "cannot be set up, because".
        """
        return []

    def trust_project(self, site: Site, home: Path) -> list[FileChange]:
        """The changes that make the agent trust the hooks that `set_up_project` gave it."""
        return []

    def hindrance(self, site: Site, home: Path) -> Hindrance | None:
        """For `doctor`, once the project is set up. What is planned is then to undo that."""
        return None

    def is_attended(self, start: Call, args: Sequence[str]) -> bool:
        """In a project: whether a person is at this session. `args` are its process's."""
        return not self.is_one_shot(args) and bool(has_a_screen_open(start.pid))

    def open_sessions(self, folder: str) -> list[OpenSession] | None:
        """For an agent whose one process serves many terminals; or else None. Runs in a thread."""
        return None

    def has_shown(self, session: str) -> bool:
        """Whether the conversation that our server was started for is a person's, on the screen."""
        return True

    def plan_in_project(self, session: str | None) -> Plan:
        """How a session that the person started is reached. `session` is one of `open_sessions`."""
        return Plan([])

    def plan_in_launch(self, folder: Path, is_one_shot: bool) -> Plan:
        """How a session that was launched from this folder is reached."""
        return self.plan_in_project(None)

    def resuming(self, session: str) -> list[str]:
        """The arguments that resume this conversation."""
        return ["--resume", session]

    def resumes_the_latest(self, args: Sequence[str]) -> bool:
        return "--continue" in args or "-c" in args

    def approval_of(self, call: Call) -> Json:
        """The hook's answer that lets a mail tool run with no dialog, if the agent needs one."""
        return {}

    def moment_of(self, call: Call) -> Moment | None:
        """None for a call that must get no mail, such as a subagent's."""
        if call.input.get("agent_id"):
            return None
        moment = self.moments.get(call.name)
        if moment in (Moment.BEFORE_TOOL, Moment.TOOL) and self.is_in_the_background(call):
            return Moment.BEFORE_BACKGROUND_TOOL if moment is Moment.BEFORE_TOOL else None
        return moment

    def is_in_the_background(self, call: Call) -> bool:
        """Whether the model has stopped waiting for this call's tool, as when its turn is over."""
        return False

    def has_dialog_at(self, call: Call) -> bool | None:
        """Whether this call opens a dialog, or shows that there is none; or else None."""
        if call.name == "Dialog":  # from a plugin
            return bool(call.input["is_open"])
        is_announced = call.input.get("notification_type") == "permission_prompt"
        if call.name == "PermissionRequest" or is_announced:
            return True
        is_going_on = call.name in self.moments and call.name != "Notification"
        return False if is_going_on and not self.is_in_the_background(call) else None

    def dialog_at(self, call: Call) -> Dialog | None:
        """The one that this call opens, if it says what that asks."""
        if not (self.has_dialog_at(call) and (tool := call.input.get("tool_name"))):
            return None
        way = Answered.BY_A_CALLER if call.input.get("waits") else Answered.IN_ITS_WINDOW
        return Dialog(str(tool), call.input.get("tool_input"), way)

    def dialogs_now(self, known: Mapping[object, Dialog]) -> Mapping[object, Dialog]:
        """`known` are those that its calls have shown. Runs in a thread."""
        return known

    async def decide(self, call: Call, approvals: Approvals) -> Json | None:
        """What to tell a caller that waits with a dialog. None leaves that to the terminal."""
        tool, arguments = call.input.get("tool_name"), call.input.get("tool_input")
        verdict = await approvals.verdict_on(tool, arguments)
        if verdict and (verdict.approved or call.name == "Dialog"):  # a plugin passes on no note
            await approvals.pass_on_note(verdict)
        return decision_of(verdict)

    def answer_dialog(self, key: object, is_approved: bool) -> bool:
        """Returns False if that must be tried again. Runs in a thread."""
        raise NotImplementedError

    def guard_the_host(self) -> int | None:
        """Keep a process that restarts our MCP server, if no person can, and return its id."""
        return None

    def is_at_work(self) -> bool | None:
        """Whether a turn is running. None leaves that to its screen. Runs in a thread."""
        return None

    def is_on_screen(self, call: Call) -> bool:
        """Whether the turn that ran this hook is the one that the user sees. Runs in a thread."""
        return True

    def answer(self, call: Call, text: str) -> Json:
        """The hook's output that gives `text` to the model."""
        if self.moments[call.name] is Moment.END:
            return {"decision": "block", "reason": text}
        if self.moments[call.name] is Moment.BEFORE_TOOL:
            refusal = {"permissionDecision": "deny", "permissionDecisionReason": text}
            return {"hookSpecificOutput": {"hookEventName": call.name, **refusal}}
        return {"hookSpecificOutput": {"hookEventName": call.name, "additionalContext": text}}

    def last_words_at(self, call: Call) -> object:
        """Those of the turn that this call ends."""
        return call.input.get("last_assistant_message")

    def transcript_of(self, call: Call) -> object:
        """The path of the file whose rows go to `kind_of`."""
        return call.input.get("transcript_path")

    def kind_of(self, row: Json) -> RowKind | None:
        """Gets each transcript row in order. None is for a row that says nothing about mail."""
        return None

    def is_idle_since(self, wall_time: float) -> bool:
        """Whether the agent fell idle after then, with no sign in a hook or the transcript."""
        return False

    def wake(self, text: str, title: str | None) -> bool:
        """Start a turn, if there is a way other than a monitor or typing. Runs in a thread."""
        return False
