"""A scratch HOME with one root, and inboxd processes that are confined to it."""

import json
import os
import pty
import signal
import subprocess
import sys
import tempfile
import termios
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil

from inboxd.mailbox.speakers import SHELL_VARIABLES
from inboxd.runtime.processes import birth_of

T = TypeVar("T")

BIN = Path(sys.executable).parent
INBOXD = str(BIN / "inboxd")
NODE = Path(__file__).parent / "node"
_CLEARED = (
    "XDG_",
    "INBOXD_",
    "TMUX",
    "CLAUDE_",
    "CODEX_HOME",
    "GEMINI_CLI_HOME",
    "QWEN_HOME",
    "COPILOT_HOME",
    "GROK_HOME",
    "PI_CODING_AGENT_DIR",
    *SHELL_VARIABLES,  # a coding agent may be running the tests
    "NO_COLOR",
    "NOTIFY_",
    "WATCHDOG_",
    "JOURNAL_",
    "DBUS_",
    "PYTHONDONTWRITEBYTECODE",  # users do not compile the sources at every start
    "PYTHONUNBUFFERED",
    "HTTP_PROXY",  # so that requests to a loopback server stay on this machine
    "http_proxy",
    "COLUMNS",
)


def wait_for(condition: Callable[[], T], timeout: float = 40, every: float = 0.01) -> T:
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"still not true after {timeout} s: {condition}")
        time.sleep(every)
    return result


def isolate() -> None:
    """Start again with only loopback, and as process 1, so that whatever we start dies with us."""
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    if os.getpid() != 1:
        spaces = ["--map-root-user"] * bool(os.getuid()) + ["--net", "--pid", "--mount-proc"]
        again = [sys.executable, "-u", *sys.orig_argv[1:]]
        os.execvp("unshare", ["unshare", *spaces, "--fork", "--kill-child", *again])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def whole_lines(path: Path) -> list[str]:
    return path.read_text().split("\n")[:-1] if path.exists() else []


class Process:
    """A program that runs beside the caller, with its output in files."""

    def __init__(self, argv: Sequence[str], box: "Sandbox", env: dict[str, str]) -> None:
        stem = box.home / f"process-{len(box.processes)}"
        self.stdout, self.stderr = stem.with_suffix(".out"), stem.with_suffix(".err")
        with self.stdout.open("w") as out, self.stderr.open("w") as err:
            self.popen = subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=out, stderr=err, cwd=box.home, env=env
            )
        self.pid = self.popen.pid

    def events(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in whole_lines(self.stdout)]

    def texts(self) -> list[str]:
        return [event["text"] for event in self.events()]

    def logs(self, event: str | None = None) -> list[dict[str, Any]]:
        lines = (json.loads(line) for line in whole_lines(self.stderr) if line.startswith("{"))
        return [line for line in lines if event in (None, line["event"])]

    def logged(self, event: str, times: int = 1) -> dict[str, Any]:
        """Wait until `event` has been logged that often, and return that line."""
        wait_for(lambda: len(self.logs(event)) >= times or self.popen.poll() is not None)
        assert len(self.logs(event)) >= times, self.stderr.read_text()
        return self.logs(event)[times - 1]

    def send_signal(self, number: int) -> None:
        self.popen.send_signal(number)

    def stop(self, number: int = signal.SIGTERM) -> int:
        self.send_signal(number)
        return self.popen.wait(60)

    def kill(self) -> None:
        self.stop(signal.SIGKILL)

    def kill_with_its_children(self) -> None:
        """A child, such as a launched agent's MCP server, would go on writing in the home."""
        is_running = self.popen.poll() is None
        children = psutil.Process(self.pid).children(recursive=True) if is_running else []
        self.kill()
        for child in children:
            with suppress(psutil.Error):
                child.kill()
        wait_for(lambda: not any(birth_of(child.pid) for child in children))


class Sandbox:
    def __init__(self, home: Path) -> None:
        self.home = home.resolve()
        self.root = self.home / ".agent-cli/teams"
        self.state = self.home / "state"
        self.config = self.home / "config.toml"
        self.processes: list[Process] = []
        self.env = {key: value for key, value in os.environ.items() if not key.startswith(_CLEARED)}
        self.env |= {
            "HOME": str(self.home),
            "INBOXD_STATE_DIR": str(self.state),
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        }

    @contextmanager
    def entered(self) -> Iterator["Sandbox"]:
        """Confine this process too, and end the processes that were started."""
        before = dict(os.environ)
        os.environ.clear()
        os.environ.update(self.env)
        try:
            yield self
        finally:
            os.environ.clear()
            os.environ.update(before)
            for process in self.processes:
                process.kill_with_its_children()

    def inbox(self, member: str = "worker", team: str = "demo") -> Path:
        return self.root / team / "inboxes" / f"{member}.json"

    def entries(self, member: str = "worker", team: str = "demo") -> list[Any]:
        return list(json.loads(self.inbox(member, team).read_bytes()))

    def flags(self, member: str = "worker", team: str = "demo") -> list[Any]:
        return [entry.get("read") for entry in self.entries(member, team)]

    def put(
        self, content: object, member: str = "worker", team: str = "demo", *, age: float = 0
    ) -> Path:
        """Replace an inbox in one step, as another program would."""
        path = self.inbox(member, team)
        path.parent.mkdir(parents=True, exist_ok=True)
        temp = self.home / "put.tmp"
        temp.write_bytes(
            content if isinstance(content, bytes) else json.dumps(content, indent=2).encode()
        )
        if age:
            os.utime(temp, (time.time() - age,) * 2)
        return temp.replace(path)

    def run(
        self, *args: object, code: int | None = 0, via: Sequence[str] = (), **options: Any
    ) -> subprocess.CompletedProcess[str]:
        env = self.env | options.pop("env", {})
        if "input" not in options:
            options["stdin"] = subprocess.DEVNULL
        result = subprocess.run(
            [*via, INBOXD, *map(str, args)], env=env, cwd=self.home, capture_output=True, text=True,
            timeout=120, **options,
        )  # fmt: skip
        assert code in (None, result.returncode), (result.returncode, result.stderr)
        assert "Traceback" not in result.stderr, result.stderr
        return result

    def json(self, *args: object, **options: Any) -> list[dict[str, Any]]:
        return [
            json.loads(line) for line in self.run(*args, "--json", **options).stdout.splitlines()
        ]

    def spawn(self, *argv: object, env: dict[str, str] | None = None) -> Process:
        self.processes.append(Process(list(map(str, argv)), self, self.env | (env or {})))
        return self.processes[-1]

    def python(self, source: str, *args: object) -> Process:
        return self.spawn(sys.executable, "-u", "-c", source, *args)

    def start(
        self, *args: object, via: Sequence[str] = (), env: dict[str, str] | None = None
    ) -> Process:
        """Start `inboxd watch` or `inboxd run`, and wait until it is ready."""
        process = self.spawn(*via, INBOXD, *args, env=env)
        process.logged("ready")
        return process

    @contextmanager
    def terminal(
        self, *args: str, wait: bool = False, env: dict[str, str] | None = None
    ) -> Iterator[Callable[[], str]]:
        """Run inboxd on a terminal of 80 columns. Yields a function that gives what it shows."""
        ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (24, 80))
        shown = bytearray()

        def collect() -> None:
            with open(ours, "rb", buffering=0) as screen, suppress(OSError):
                while chunk := screen.read(65536):
                    shown.extend(chunk)

        reader, env = threading.Thread(target=collect), self.env | {"TERM": "xterm"} | (env or {})
        with subprocess.Popen(
            [INBOXD, *args], stdin=theirs, stdout=theirs, stderr=theirs, env=env
        ) as process:
            os.close(theirs)
            reader.start()
            try:
                if wait:
                    reader.join()
                yield lambda: bytes(shown).decode(errors="replace").replace("\r\n", "\n")
            finally:
                process.terminate()


@contextmanager
def scratch() -> Iterator[Sandbox]:
    with (
        tempfile.TemporaryDirectory(prefix="inboxd-") as home,
        Sandbox(Path(home)).entered() as box,
    ):
        yield box
