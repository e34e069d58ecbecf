"""Codex: hooks and the MCP server as `-c` flags, and an app server of its own to wake it through.

A launch must start that server, since Codex's `-c` flags keep it off the shared daemon, and nothing
else can wake it. The server does not end with its terminal, so a small guard stays to end it.

Undocumented: `hooks.state`, which holds the trust in a hook, and the rows of its transcript.
"""

import json
import math
import os
import shlex
import subprocess
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from inboxd import InboxdError, RefusedError, UsageError
from inboxd.agents.calls import Call, Json
from inboxd.agents.clients.arguments import Arguments, arguments_of_process
from inboxd.agents.clients.base import (
    SERVER_NAME,
    Answered,
    Client,
    Dialog,
    FileChange,
    Hindrance,
    Launch,
    OpenSession,
    Plan,
    Program,
    Site,
    UnknownScreenError,
    hook_command,
    hooks_for,
    hooks_turned_off,
    table_at,
)
from inboxd.agents.clients.codex_repair import with_swallowed_keys_freed
from inboxd.agents.clients.codex_server import (
    PATIENCE,
    AppServer,
    connected,
    guard_our_mcp_server,
    loaded_threads,
    open_threads,
)
from inboxd.agents.parcels import NOT_RUN
from inboxd.agents.terminal.courier import Courier, Moment, RowKind
from inboxd.mailbox.projects import git_folder
from inboxd.runtime.disk import naming
from inboxd.runtime.processes import commands_on_terminals
from inboxd.values.text import one_line

# A busy machine may need more than Codex's own time limit, and it would then get no mail.
_SERVER_SETTINGS = {"default_tools_approval_mode": "approve", "startup_timeout_sec": 120}
# With no terminal, the server that `init` sets up would make a second member of one conversation.
_JOINS_NO_PROJECT = json.dumps(
    {"mcp_servers": {SERVER_NAME: {"command": "true", "enabled": False}}}
)
_LAUNCHS_SOCKET = "codex"
_ONE_SHOT = {"exec", "e", "review"}
_CONFIG_FLAGS = ("-c", "--config", "--enable", "--disable")
_VALUED = {
    *_CONFIG_FLAGS, "-m", "--model", "-s", "--sandbox", "-a", "--ask-for-approval", "-C", "--cd",
    "-p", "--profile", "-i", "--image", "--add-dir", "--local-provider", "--env", "--remote",
    "--remote-auth-token-env",
}  # fmt: skip
# Codex keeps a thread loaded for a minute after the user has left it, and does not say which
# thread is on the screen. With no such delay, only /fork, /side and its Command Center leave
# any doubt.
_UNLOAD_AT_ONCE = {"thread_unload_delay_secs": 0}
# Flags that work with `--remote`. With it, Codex refuses some others and half ignores a profile.
_KEPT_BY_A_SERVER = {
    *_CONFIG_FLAGS, "-m", "--model", "-s", "--sandbox", "-a", "--ask-for-approval", "-C", "--cd",
    "--search", "--yolo", "--dangerously-bypass-approvals-and-sandbox", "--last", "--no-alt-screen",
}  # fmt: skip


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{_toml(k)}={_toml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


def _flags(settings: Json) -> list[str]:
    return [word for key, value in settings.items() for word in ("-c", f"{key}={_toml(value)}")]


def _count_terminals() -> int:
    return len(
        {
            terminal
            for terminal, (program, *args) in commands_on_terminals()
            if Path(program).name.startswith("codex")
            if Arguments.of(args, _VALUED).verb not in (*_ONE_SHOT, "app-server")
        }
    )


def _daemons_socket() -> str:
    return os.path.realpath(Codex.home(os.environ) / "app-server-control/app-server-control.sock")


class CodexCourier(Courier):
    shows_lines_at = (Moment.PROMPT, Moment.BEFORE_TOOL, Moment.TOOL, Moment.END)

    def _lacks_hooks(self, has_called: bool) -> bool:
        """Codex runs no hook before its first prompt."""
        return False


class Codex(Client):
    name = "codex"
    title = "Codex"
    tried = "0.177.3"
    moments: ClassVar = {
        "SessionStart": Moment.START,
        "UserPromptSubmit": Moment.PROMPT,
        "PreToolUse": Moment.BEFORE_TOOL,
        "PostToolUse": Moment.TOOL,
        "Stop": Moment.END,
        "Interrupt": Moment.IDLE,
    }
    courier = CodexCourier
    tool_prefix = f"mcp__{SERVER_NAME.replace('-', '_')}__"
    path_variables = ("CODEX_HOME",)
    acp = Program(
        name, ["codex-acp"], "@agentclientprotocol/codex-acp", "codex login", "workspace-write",
        {"CODEX_CONFIG": _JOINS_NO_PROJECT}, "CODEX_PATH",
        session_keys={"mcpStartupAwaitTimeoutMs": 30_000}, gives_asides_no_id=True,
    )  # fmt: skip
    keys_by_thread = True
    launch_variable = ""  # its daemon has the variables of whichever run was the first
    is_set_up_for_the_user = False
    wake_obstacle = (
        "it has no conversation open, or several, as after /fork or /side, or its server has gone"
    )

    def __init__(self) -> None:
        self._socket, self._is_one_shot = "", False
        self._thread: object = None  # the id of the conversation that we follow
        self._own_thread: str | None = None  # in a project, the one that is this member
        self._has_our_server: dict[str, bool] = {}  # for each thread
        self._rollout = _Rollout()
        self._patches: dict[object, Json] = {}  # the input of each in this turn, by its call's id

    def is_one_shot(self, args: Sequence[str]) -> bool:
        return Arguments.of(args, _VALUED).verb in _ONE_SHOT

    def plan(self, launch: Launch) -> Plan:
        args, given = launch.args, Arguments.of(launch.args, _VALUED)
        names = {flag for flag, _ in given.flags}
        if elsewhere := names & {"--remote", "--cloud"}:
            raise UsageError(f"with {elsewhere.pop()}, Codex runs where inboxd's hooks cannot")
        theirs = [f"{flag}={value}" for flag, value in given.flags if flag in _CONFIG_FLAGS]
        flags = self._our_flags(launch, theirs)
        # Ours go last, since `-c` flags after a subcommand replace all those before it.
        together = [*args[: given.end], *theirs, *flags, *args[given.end :]]
        if self.is_one_shot(args):
            return Plan([launch.program, *together])
        if others := sorted(names - _KEPT_BY_A_SERVER):
            # Plain runs of Codex share a daemon, which would give this run another's variables.
            alone = ["--no-daemon"] * ("--no-daemon" not in names)
            note = f"With {others[0]}, Codex gets no mail before its first prompt."
            return Plan([launch.program, *alone, *together], notes=[note], can_be_woken=False)
        # Without a folder, `resume` would choose among the sessions of every project.
        here = [] if given.has("-C", "--cd") else ["--cd", os.getcwd()]
        url = f"unix://{(socket := launch.folder / _LAUNCHS_SOCKET)}"
        settings = [*theirs, *flags, *_flags(_UNLOAD_AT_ONCE)]  # the server does the work
        return Plan(
            [launch.program, "--remote", url, *here, *launch.args],
            server=[launch.program, *settings, "app-server", "--listen", url],
            is_up=socket.exists,
        )

    def _our_flags(self, launch: Launch, theirs: Sequence[str]) -> list[str]:
        hooks = hooks_for(launch.hook_command, [*self.moments, "PermissionRequest"])
        flags = _flags({f"hooks.{name}": groups for name, groups in hooks.items()})
        (listed,) = _hooks_listed([launch.program, *flags, *theirs])
        trust = _trust_in(e for e in listed if e.get("command") == launch.hook_command)
        if len(trust) < len(hooks):
            raise RefusedError(
                "Codex does not take inboxd's hooks: its config or a flag turns hooks off, or a -c"
                " flag sets hooks of its own, which belong in its config"
            )
        server = launch.mcp_server | _SERVER_SETTINGS
        return flags + _flags({"hooks.state": trust, f"mcp_servers.{SERVER_NAME}": server})

    @staticmethod
    def home(env: Mapping[str, str]) -> Path:
        return Path(env.get("CODEX_HOME") or Path.home() / ".codex").absolute()

    def set_up_project(self, site: Site) -> list[FileChange]:
        """Each worktree needs its own config."""
        hooks = hooks_for(
            hook_command(site.sessions, "thread"), [*self.moments, "PermissionRequest"]
        )
        changes = [FileChange(path, keys={"hooks": hooks}) for path in _hook_files(site)]
        for each in site.worktrees:
            path = Path(each, ".codex/config.toml")
            keys = _UNLOAD_AT_ONCE | {"mcp_servers": {SERVER_NAME: _server_for(site, path)}}
            otherwise = "" if each == site.worktrees[0] else f"Codex will not join in {each}."
            changes.append(FileChange(path, keys=keys, otherwise=otherwise))
        return changes

    def repaired(self, path: Path, text: str) -> str:
        return with_swallowed_keys_freed(text) if path.suffix == ".toml" else text

    def trust_project(self, site: Site, home: Path) -> list[FileChange]:
        config, ours = home / "config.toml", {}
        regained: Json = {}
        state = table_at(site.planned_keys(config), "hooks", "state")
        for path in _hook_files(site):
            listed = _hooks_once_written(site, path)
            if not (trust := _trust_in(each for each in listed if _is_ours(each, site))):
                raise RefusedError(f"it would take none of inboxd's hooks from {path}")
            for key, entry in trust.items():
                is_turned_off = table_at(state, key).get("enabled") is False
                ours[key] = entry | ({"enabled": True} if is_turned_off else {})
            regained |= _trust_left_behind([e for e in listed if not _is_ours(e, site)], state)
        asks = "Codex asks you to trust inboxd's hooks, if it does not trust them yet."
        return [
            FileChange(config, keys={"hooks": {"state": trust}}, otherwise=asks, is_a_repair=repair)
            for trust, repair in ((regained, True), (ours, False))
            if trust
        ]

    def hindrance(self, site: Site, home: Path) -> Hindrance | None:
        """Codex itself is asked, since any of its layers of config can turn hooks off."""
        config = home / "config.toml"
        for each in site.worktrees:
            if (
                table_at(site.found_keys(config), "projects", each).get("trust_level")
                == "untrusted"
            ):
                return hooks_turned_off(f'trust_level = "untrusted" for {each}', config)
            path = Path(each, ".codex/config.toml")
            if table_at(site.found_keys(path), "mcp_servers", SERVER_NAME).get("enabled") is False:
                return Hindrance(f"has {SERVER_NAME} turned off in {path}", _AGAIN)
        if not (site.program and home.is_dir()):
            return None
        # Codex lists only a trusted project's hooks, and asks its person about one that is new.
        for_now = _flags({"projects": {e: {"trust_level": "trusted"} for e in site.worktrees}})
        state = table_at(site.planned_keys(config), "hooks", "state")
        places = _hooks_listed([site.program, *for_now], site.worktrees, home)
        for folder, listed in zip(site.worktrees, places, strict=True):
            if not (ours := [each for each in listed if _is_ours(each, site)]):
                return Hindrance(
                    f"finds none of inboxd's hooks in {folder}",
                    f"If its config has `features.hooks = false`, take that out. {_AGAIN}",
                )
            if not all(each["enabled"] and each["trustStatus"] == "trusted" for each in ours):
                return Hindrance(
                    f"skips inboxd's hooks in {folder}, since they are not trusted or are off",
                    "Trust them with /hooks in Codex, or run this in the project: inboxd init",
                )
            if _trust_left_behind([e for e in listed if e["trustStatus"] != "trusted"], state):
                return Hindrance(f"skips a hook of yours in {folder}, since it has moved", _AGAIN)
        return None

    def is_attended(self, start: Call, args: Sequence[str]) -> bool:
        return not self.is_one_shot(args) and bool(start.input.get("transcript_path"))

    def open_sessions(self, folder: str) -> list[OpenSession] | None:
        """Only threads that have our MCP server count.

        Those were loaded with our config, which has the daemon unload them with their terminal.
        """
        if "--managed-daemon" not in (arguments_of_process(os.getppid()) or ()):
            return None
        with connected(_daemons_socket(), PATIENCE) as app:
            here = [t for t in open_threads(app) if t["cwd"] == folder and not t.get("ephemeral")]
            for id_ in {each["id"] for each in here} - self._has_our_server.keys():
                # A thread that was loaded before `init` lists our server too, but does not run it.
                self._has_our_server[id_] = any(app.states_of_our_server(id_))
        self._has_our_server = {each["id"]: self._has_our_server[each["id"]] for each in here}
        return [
            OpenSession(each["id"], each["name"] if each["name"] != each["preview"] else None)
            for each in here
            if self._has_our_server[each["id"]]
        ]

    def plan_in_project(self, session: str | None) -> Plan:
        """Only the shared daemon can be asked who has a thread open, so no other is woken."""
        if session:
            self._socket, self._own_thread = _daemons_socket(), session
        return Plan([], can_be_woken=bool(session), shows_its_session=False)

    def plan_in_launch(self, folder: Path, is_one_shot: bool) -> Plan:
        # Codex leaves a link here, and the socket itself outlasts a removal of our folder.
        socket, self._is_one_shot = folder / _LAUNCHS_SOCKET, is_one_shot
        self._socket = os.path.realpath(socket) if socket.exists() else ""
        return Plan([], can_be_woken=bool(self._socket))

    def resuming(self, session: str) -> list[str]:
        return ["resume", session]

    def resumes_the_latest(self, args: Sequence[str]) -> bool:
        return "resume" in args and "--last" in args

    def _maybe_on_screen(self, app: AppServer) -> list[Json]:
        """On the daemon, a terminal holds our thread and any that were forked from or to it."""
        threads = open_threads(app)
        if not (own := self._own_thread):
            return threads
        origin = next((each.get("forkedFromId") for each in threads if each["id"] == own), None)
        kin = [t for t in threads if t["id"] in (own, origin) or t.get("forkedFromId") == own]
        return kin if any(each["id"] == own for each in kin) else []

    def answer(self, call: Call, text: str) -> Json:
        if self.moments[call.name] is Moment.END:  # Codex escapes this text itself
            text = text.replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&")
        if self.moments[call.name] is Moment.BEFORE_TOOL and text != NOT_RUN:
            # A refusal's reason is thrown at the model's script, which need not pass it on.
            refusal = super().answer(call, NOT_RUN)
            refusal["hookSpecificOutput"]["additionalContext"] = text
            return refusal
        return super().answer(call, text)

    def moment_of(self, call: Call) -> Moment | None:
        """Several conversations may run at once, and we follow the one that was last prompted."""
        if (call.name, call.input.get("tool_name")) == ("PreToolUse", "apply_patch"):
            self._patches[call.input.get("tool_use_id")] = call.input["tool_input"]
        elif call.name == "UserPromptSubmit":
            self._patches = {}
        is_aside = not (call.input.get("transcript_path") or self._is_one_shot)  # as by /side
        if is_aside or not (moment := super().moment_of(call)):
            return None
        thread = call.input.get("session_id")
        if moment in (Moment.START, Moment.PROMPT):
            self._thread = thread
        elif self._thread not in (None, thread):
            return None
        if moment is Moment.PROMPT:
            self._rollout.saw_prompt(call.input.get("turn_id"))
        elif moment in (Moment.END, Moment.IDLE):
            self._rollout.is_end_reported = True
        return moment

    def is_in_the_background(self, call: Call) -> bool:
        is_a_tools = self.moments.get(call.name) in (Moment.BEFORE_TOOL, Moment.TOOL)
        is_its_own = is_a_tools and not call.input.get("agent_id")
        return is_its_own and not self._rollout.waits_for_tools_of(call.input.get("turn_id"))

    def is_on_screen(self, call: Call) -> bool:
        if not self._socket:
            return True
        with suppress(OSError), connected(self._socket, _PATIENCE_IN_A_HOOK) as app:
            # A turn runs on when its terminal closes, and the daemon does not say which did.
            lasting = [each for each in open_threads(app) if not each.get("ephemeral")]
            if self._own_thread and len(lasting) > _count_terminals():
                return False
            kept = [each["id"] for each in self._maybe_on_screen(app) if not each.get("ephemeral")]
            return kept == [call.input.get("session_id")]
        return False

    def dialogs_now(self, known: Mapping[object, Dialog]) -> Mapping[object, Dialog]:
        """Its server is asked, since Codex shows no dialog for as long as a hook runs."""
        with suppress(OSError), connected(self._socket, _PATIENCE_IN_A_HOOK) as app:
            return {_key_of(each): self._dialog_in(each) for each in self._open_requests(app)}
        return known

    def _open_requests(self, app: AppServer) -> list[Json]:
        """The server repeats a thread's open requests to whoever joins it."""
        for thread in [each for each in self._ours(app) if each["status"].get("activeFlags")]:
            app.join(thread["id"])
        return app.requests

    def _dialog_in(self, request: Json) -> Dialog:
        terms = {k: v for k, v in request["params"].items() if v and k not in _NOT_FOR_A_PERSON}
        if request["method"] == "item/commandExecution/requestApproval":
            return Dialog("Bash", terms, Answered.BY_THE_CLIENT)
        # The request for a change to files does not say what that is, and only the hook does.
        if request["method"] == "item/fileChange/requestApproval":
            patch = self._patches.get(request["params"]["itemId"])
            way = Answered.BY_THE_CLIENT if patch else Answered.IN_ITS_WINDOW
            return Dialog("apply_patch", terms | (patch or {}), way)
        return Dialog(request["method"], terms)

    def answer_dialog(self, key: object, is_approved: bool) -> bool:
        with suppress(OSError), connected(self._socket, PATIENCE) as app:
            for each in self._open_requests(app):
                if _key_of(each) == key:
                    app.answer(each, decision="accept" if is_approved else "decline")
                    return True
        return False

    def guard_the_host(self) -> int | None:
        return guard_our_mcp_server(self._socket) if self._socket else None

    def is_at_work(self) -> bool | None:
        if not self._socket:
            return None
        with suppress(OSError), connected(self._socket, _PATIENCE_IN_A_HOOK) as app:
            return any(each["status"]["type"] == "active" for each in self._ours(app))
        return False

    def _ours(self, app: AppServer) -> Iterator[Json]:
        """The member's threads, with those of its subagents."""
        own = self._own_thread
        return (t for t in loaded_threads(app) if not own or own in (t["id"], t["parentThreadId"]))

    def kind_of(self, row: Json) -> RowKind | None:
        return self._rollout.kind_of(row)

    def wake(self, text: str, title: str | None) -> bool:
        """`codex queue` cannot do this, since after an Esc its message would wait for ever."""
        with connected(self._socket, PATIENCE) as app:
            threads = self._maybe_on_screen(app)
            if not threads or any(each.get("ephemeral") for each in threads):
                return False
            if threads[1:]:
                raise UnknownScreenError
            if title and not (threads[0].get("name") or threads[0].get("preview")):
                with suppress(LookupError):  # or else our fixed line becomes its title
                    app.call("thread/name/set", threadId=threads[0]["id"], name=title)
            app.call(
                "turn/start", threadId=threads[0]["id"], input=[{"type": "text", "text": text}]
            )
        return True


_PATIENCE_IN_A_HOOK = 2.0
_NOT_FOR_A_PERSON = (
    "kind", "threadId", "turnId", "itemId", "approvalId", "startedAtMs", "environmentId",
    "commandActions", "proposedExecpolicyAmendment", "availableDecisions",
)  # fmt: skip
_AGAIN = "Run this in the project again: inboxd init"


def _key_of(request: Json) -> tuple[object, object]:
    return request["id"], request["params"].get("itemId")


def _hook_files(site: Site) -> list[Path]:
    """All worktrees use the hooks beside the repository's git folder, if a `.git` is there."""
    main = site.worktrees[0]
    is_shared = os.path.dirname(git_folder(main)) == main
    return [Path(each, ".codex/hooks.json") for each in ([main] if is_shared else site.worktrees)]


def _server_for(site: Site, config: Path) -> Json:
    """What the user has set on our server stays, unless it would keep it from running."""
    found = table_at(site.found_keys(config), "mcp_servers", SERVER_NAME)
    if found.keys() & {"command", "url"} and "--projects" not in str(found.get("args")):
        raise RefusedError(f"{config} has a server of your own that is called {SERVER_NAME}")
    # Codex hides CODEX_HOME from a server unless it is asked, and ours finds the daemon by it.
    passed = [*(each for each in found.get("env_vars", ()) if each != "CODEX_HOME"), "CODEX_HOME"]
    kept = {key: value for key, value in found.items() if (key, value) != ("enabled", False)}
    usual = site.mcp_server | _SERVER_SETTINGS
    return usual | kept | site.mcp_server | {"env_vars": passed}


def _is_ours(hook: Json, site: Site) -> bool:
    """Whichever installation of inboxd wrote it."""
    return str(hook.get("command")).endswith(f" {shlex.quote(site.sessions)} thread; exit 0")


def _trust_in(hooks: Iterable[Json]) -> Json:
    """The `hooks.state` that trusts these hooks, and no other."""
    return {each["key"]: {"trusted_hash": each["currentHash"]} for each in hooks}


def _trust_left_behind(hooks: Iterable[Json], state: Json) -> Json:
    """Release 0.3 moved the user's hooks, whose trust is then still under their old places."""
    moved = {}
    for hook in hooks:
        event = hook["key"].rsplit(":", 2)[0]  # a key ends in the places of its group and its own
        trusted_at = {
            key: entry
            for key, entry in state.items()
            if key.startswith(f"{event}:")
            if table_at(entry).get("trusted_hash") == hook["currentHash"]
        }
        if trusted_at and hook["key"] not in trusted_at:
            moved[hook["key"]] = next(iter(trusted_at.values()))
    return moved


def _hooks_once_written(site: Site, path: Path) -> list[Json]:
    """What Codex will list for a file that is only planned. A hash does not depend on the file."""
    if not site.program:
        raise RefusedError("it is not on the PATH")
    with tempfile.TemporaryDirectory(prefix="inboxd-") as folder:
        copy = Path(os.path.realpath(folder), path.name)
        copy.write_bytes(os.fsencode(site.planned_text(path) or ""))
        (listed,) = _hooks_listed([site.program], [folder], copy.parent)
    return [
        each | {"key": str(path) + each["key"].removeprefix(str(copy))}
        for each in listed
        if each["key"].startswith(f"{copy}:")
    ]


def _hooks_listed(
    codex: Sequence[str], folders: Sequence[str] = (), home: Path | None = None
) -> list[list[Json]]:
    """The hooks that Codex finds in each of these folders, or else in the current one."""
    pipe, env = subprocess.PIPE, os.environ | ({"CODEX_HOME": str(home)} if home else {})
    with naming(codex[0], "run"):
        server = subprocess.Popen(
            [*codex, "app-server"], stdin=pipe, stdout=pipe, stderr=pipe, encoding="utf-8",
            env=env, cwd=home,
        )  # fmt: skip
    with server:
        assert server.stdin and server.stdout
        (watchdog := threading.Timer(PATIENCE, server.terminate)).start()
        try:
            app = AppServer(
                lambda line: print(line, file=server.stdin, flush=True), server.stdout.readline
            )
            return [place["hooks"] for place in app.call("hooks/list", cwds=list(folders))["data"]]
        except (OSError, ValueError, LookupError):
            said = one_line(server.communicate()[1], 500) or "it gave no reason"
            raise InboxdError(f"Codex did not list its hooks: {said}") from None
        finally:
            watchdog.cancel()
            server.terminate()


_CALLS = ("function_call", "custom_tool_call")


class _Rollout:
    """What Codex's transcript says of mail and of the turn. Gets each row in order.

    Its model calls tools from a script. A script that takes long is left running in the background,
    and its hooks then fire while the model is at its next answer, or after the turn.
    """

    def __init__(self) -> None:
        self.is_end_reported = True  # by a hook, of the latest turn that had a prompt
        self._turn: object = None  # the id of the latest
        self._open_calls: set[object] = set()  # the model's calls that have no result yet
        self._has_seen_a_call = False  # so we can read them, and none being open means something
        self._latest_input = 0  # its place in the conversation

    def saw_prompt(self, turn: object) -> None:
        self._turn, self.is_end_reported = turn, False

    def waits_for_tools_of(self, turn: object) -> bool:
        """Whether the model's next request will begin only after a tool of that turn has ended."""
        if not self._has_seen_a_call:
            return True
        return bool(self._open_calls) and self._turn in (None, turn)

    def kind_of(self, row: Json) -> RowKind | None:
        if row["type"] == "compacted":
            return RowKind.REWIND
        item, kind = row["payload"], row["payload"]["type"]
        if row["type"] == "event_msg":
            return self._kind_of_event(kind, item)
        if row["type"] != "response_item":
            return None
        places = row.get("metadata") or {}
        if kind.endswith("_output") or item.get("role") in ("user", "developer"):
            self._open_calls.discard(item.get("call_id"))
            self._latest_input = places.get("history_sequence", 0)
            return RowKind.INPUT
        # Codex starts a tool while the answer still streams, so input can come between its rows.
        # A row also says how far its request went. For a summary that is short of the last input.
        is_stale = self._open_calls or (
            places.get("sampled_through_sequence", math.inf) < self._latest_input
        )
        if kind in _CALLS:
            self._open_calls.add(item.get("call_id"))
            self._has_seen_a_call = True
        return None if is_stale else RowKind.OUTPUT

    def _kind_of_event(self, kind: str, event: Json) -> RowKind | None:
        if kind == "task_started":
            self._turn = event["turn_id"]
            self._open_calls.clear()
        if kind != "task_complete":
            return None
        # No hook reports the end of a turn that fails, or whose prompt another hook refuses.
        if event.get("error"):
            return RowKind.REFUSAL
        is_unreported = event["turn_id"] == self._turn and not self.is_end_reported
        return RowKind.INTERRUPTION if is_unreported else None
