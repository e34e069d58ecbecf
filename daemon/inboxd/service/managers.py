"""Installing the service under systemd or launchd."""

import getpass
import os
import re
import shutil
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import NamedTuple

from inboxd.mailbox.files import naming
from inboxd.mailbox.settings import Settings, Where, absolute
from inboxd.service import units
from inboxd.values.errors import InboxdError
from inboxd.values.text import one_line


class ServiceStatus(NamedTuple):
    installed: bool
    running: bool
    pid: int | None
    detail: str
    file: str
    logs: str


def launch_for(settings: Settings, where: Where) -> units.Launch:
    """Roots are fixed only if the caller chose them, so that the config's can be reloaded."""
    # -P keeps a folder named inboxd in the home folder from being imported.
    argv = [os.path.abspath(sys.executable), "-P", "-m", "inboxd", "run"]
    env = units.carried_over(os.environ)
    if where.get("config") or os.environ.get("INBOXD_CONFIG"):
        argv += ["--config", str(settings.config)]
    listed = os.environ.get("INBOXD_ROOT")
    if where.get("roots") or (listed and any(os.pathsep in root for root in settings.roots)):
        argv += [word for root in settings.roots for word in ("--root", root)]
    elif listed:
        env["INBOXD_ROOT"] = os.pathsep.join(settings.roots)
    env["INBOXD_STATE_DIR"] = settings.state_dir
    return units.Launch(argv, env, settings.grace)


def _call(*argv: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )


class Manager(ABC):
    program: str
    path: str
    logs: str

    @abstractmethod
    def text(self, launch: units.Launch) -> str: ...

    @abstractmethod
    def is_there(self) -> bool: ...

    @abstractmethod
    def status(self) -> ServiceStatus: ...

    @abstractmethod
    def _start(self) -> None: ...

    @abstractmethod
    def _stop(self) -> None: ...

    def advice(self) -> str | None:
        return None

    def _forget(self) -> None:  # noqa: B027
        """Called once the file is gone."""

    def _must(self, *argv: str) -> None:
        if (result := _call(*argv)).returncode:
            cause = one_line(result.stderr) or f"exit {result.returncode}"
            raise InboxdError(f"`{' '.join(argv)}` failed: {cause} (logs: {self.logs})")

    def require(self) -> None:
        if not self.is_there():
            raise InboxdError(
                f"no service manager answers here ({self.program}); run `inboxd run` in the"
                " foreground, in tmux or under your own supervisor instead"
            )

    def install(self, launch: units.Launch) -> None:
        text = self.text(launch)
        self.require()
        with naming(self.path, "write"):
            os.makedirs(os.path.dirname(self.path), exist_ok=True)
            with open(temp := f"{self.path}.tmp", "w", encoding="utf-8") as file:
                file.write(text)
            os.chmod(temp, 0o644)  # launchd refuses one that others can write
            os.replace(temp, self.path)
        self._start()

    def uninstall(self) -> bool:
        """Returns whether there was a service."""
        if not os.path.lexists(self.path):
            return False
        if there := self.is_there():
            self._stop()
        with naming(self.path, "remove"):
            os.unlink(self.path)
        if there:
            self._forget()
        return True


class Systemd(Manager):
    program = "systemctl --user"
    logs = "journalctl --user -u inboxd"
    _CTL = ("systemctl", "--user")

    def __init__(self) -> None:
        self.path = absolute(
            f"systemd/user/{units.UNIT_NAME}",
            absolute(os.environ.get("XDG_CONFIG_HOME") or "~/.config"),
        )

    def text(self, launch: units.Launch) -> str:
        return units.systemd_unit(launch)

    def is_there(self) -> bool:
        return (
            bool(shutil.which("systemctl")) and not _call(*self._CTL, "show-environment").returncode
        )

    def _start(self) -> None:
        self._must(*self._CTL, "daemon-reload")
        self._must(*self._CTL, "enable", self.path)
        self._must(*self._CTL, "restart", units.UNIT_NAME)

    def _stop(self) -> None:
        self._must(*self._CTL, "disable", "--now", units.UNIT_NAME)

    def _forget(self) -> None:
        self._must(*self._CTL, "daemon-reload")
        _call(*self._CTL, "reset-failed", units.UNIT_NAME)

    def status(self) -> ServiceStatus:
        self.require()
        shown = _call(*self._CTL, "show", units.UNIT_NAME).stdout
        keys = dict(line.split("=", 1) for line in shown.splitlines() if "=" in line)
        running = keys.get("ActiveState") in ("active", "reloading")
        detail = keys.get("StatusText", "") if running else keys.get("SubState", "")
        if not running and keys.get("ExecMainStatus") == "78":
            detail = "its config is bad: see `inboxd run --check`"
        pid = int(keys.get("MainPID", 0)) or None
        return ServiceStatus(os.path.exists(self.path), running, pid, detail, self.path, self.logs)

    def advice(self) -> str | None:
        with suppress(OSError, KeyError):
            if os.path.exists(f"/var/lib/systemd/linger/{getpass.getuser()}"):
                return None
        return "It stops when you log out. To keep it running (lingering): loginctl enable-linger"


class Launchd(Manager):
    program = "launchctl"

    def __init__(self) -> None:
        self.path = absolute(f"~/Library/LaunchAgents/{units.LAUNCHD_LABEL}.plist")
        self.logs = units.launchd_log()
        self._domain = f"gui/{os.getuid()}"
        self._target = f"{self._domain}/{units.LAUNCHD_LABEL}"

    def text(self, launch: units.Launch) -> str:
        return units.launchd_plist(launch)

    def is_there(self) -> bool:
        return (
            bool(shutil.which("launchctl"))
            and not _call("launchctl", "print", self._domain).returncode
        )

    def _describe(self) -> str | None:
        result = _call("launchctl", "print", self._target)
        return None if result.returncode else result.stdout

    def _start(self) -> None:
        self._stop()
        self._must("launchctl", "enable", self._target)
        self._must("launchctl", "bootstrap", self._domain, self.path)

    def _stop(self) -> None:
        if self._describe() is not None:
            _call("launchctl", "bootout", self._target)
            # bootout may return first, and bootstrap fails until the old one has gone.
            deadline = time.monotonic() + 120
            while self._describe() is not None:
                if time.monotonic() > deadline:
                    raise InboxdError(f"`launchctl bootout {self._target}` did not stop it")
                time.sleep(0.1)

    def status(self) -> ServiceStatus:
        self.require()
        found = re.search(r"^\s*pid = (\d+)", self._describe() or "", re.MULTILINE)
        pid = int(found[1]) if found else None
        return ServiceStatus(os.path.exists(self.path), bool(pid), pid, "", self.path, self.logs)


def manager(launchd: bool) -> Manager:
    return Launchd() if launchd or sys.platform == "darwin" else Systemd()
