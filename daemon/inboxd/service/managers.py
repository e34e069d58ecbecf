"""What installing the service takes, under any manager."""

import os
import shutil
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from inboxd.handlers.command import CommandHandler
from inboxd.mailbox import speakers
from inboxd.mailbox.settings import Settings, Where
from inboxd.runtime import disk
from inboxd.runtime.disk import naming
from inboxd.service import units
from inboxd.values.errors import InboxdError
from inboxd.values.subscription import Subscription
from inboxd.values.text import one_line


class ServiceStatus(NamedTuple):
    installed: bool
    running: bool
    pid: int | None
    detail: str
    file: str
    logs: str
    last_exit_code: int | None = None


def spec_for(settings: Settings, where: Where, hooks: Sequence[Subscription]) -> units.UnitSpec:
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
    if speakers.enclosure(*settings.roots):  # a service that an agent installs stays inside it
        env[speakers.SESSION_VARIABLE] = "installed-by-an-agent"
    paths = [argv[0], __file__, settings.state_dir, settings.config or "", *settings.roots]
    for hook in hooks:
        if isinstance(hook.handler, CommandHandler):
            paths += (hook.handler.cwd, shutil.which(hook.handler.argv[0]) or "")
    startup_log = units.launchd_startup_log()
    return units.UnitSpec(argv, env, settings.grace, startup_log, list(filter(None, paths)))


def call(
    *argv: str, env: dict[str, str] | None = None, cwd: str | None = None
) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", env=env,
        cwd=cwd,
    )  # fmt: skip


class Manager(ABC):
    program: str
    path: str
    logs: str

    @abstractmethod
    def text(self, spec: units.UnitSpec) -> str: ...

    @abstractmethod
    def is_there(self) -> bool: ...

    @abstractmethod
    def status(self) -> ServiceStatus: ...

    @abstractmethod
    def _start(self) -> None: ...

    @abstractmethod
    def _stop(self) -> None: ...

    def own_variables(self) -> dict[str, str]:
        """What the manager gives every service."""
        names = "HOME", "USER", "LOGNAME", "SHELL", "TMPDIR"
        return {name: os.environ[name] for name in names if name in os.environ}

    def check(self, spec: units.UnitSpec) -> subprocess.CompletedProcess[str]:
        """`run --check` with the service's variables, since a login may depend on the shell's."""
        self.require()
        return call(*spec.argv, "--check", env=self.own_variables() | dict(spec.env), cwd="/")

    def advice(self) -> str | None:
        return None

    def warnings(self, spec: units.UnitSpec) -> list[str]:
        """What this manager would do to the service that its user may not expect."""
        return []

    def _forget(self) -> None:  # noqa: B027
        """Called once the file is gone."""

    def _must(self, *argv: str) -> None:
        if (result := call(*argv)).returncode:
            cause = one_line(result.stderr) or f"exit {result.returncode}"
            raise InboxdError(f"`{' '.join(argv)}` failed: {cause} (logs: {self.logs})")

    def require(self) -> None:
        if not self.is_there():
            raise InboxdError(
                f"no service manager answers here ({self.program}); run `inboxd run` in the"
                " foreground, in tmux or under your own supervisor instead"
            )

    def install(self, spec: units.UnitSpec) -> None:
        text = self.text(spec)
        with naming(self.path, "write"):
            os.makedirs(os.path.dirname(self.path), exist_ok=True)
        disk.save(self.path, text.encode(), mode=0o644)  # launchd refuses one that others can write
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
