"""The service under systemd."""

import getpass
import os
import shutil
from contextlib import suppress

from inboxd.mailbox.settings import absolute
from inboxd.service import units
from inboxd.service.managers import Manager, ServiceStatus, call

_IN_PLAIN_WORDS = {"dead": "stopped", "start": "starting", "auto-restart": "restarting"}


class Systemd(Manager):
    program = "systemctl --user"
    logs = "journalctl --user -u inboxd"
    _CTL = ("systemctl", "--user")

    def __init__(self) -> None:
        self.path = absolute(
            f"systemd/user/{units.UNIT_NAME}",
            absolute(os.environ.get("XDG_CONFIG_HOME") or "~/.config"),
        )

    def text(self, spec: units.UnitSpec) -> str:
        return units.systemd_unit(spec)

    def is_there(self) -> bool:
        return (
            bool(shutil.which("systemctl")) and not call(*self._CTL, "show-environment").returncode
        )

    def own_variables(self) -> dict[str, str]:
        """systemctl writes a value that has special characters as $'...', with C's escapes."""
        variables = super().own_variables()
        for line in call(*self._CTL, "show-environment").stdout.splitlines():
            name, _, value = line.partition("=")
            if value.startswith("$'"):
                value = os.fsdecode(value[2:-1].encode().decode("unicode_escape").encode("latin-1"))
            variables[name] = value
        return variables

    def _start(self) -> None:
        self._must(*self._CTL, "daemon-reload")
        self._must(*self._CTL, "enable", self.path)
        self._must(*self._CTL, "restart", units.UNIT_NAME)

    def _stop(self) -> None:
        self._must(*self._CTL, "disable", "--now", units.UNIT_NAME)

    def _forget(self) -> None:
        self._must(*self._CTL, "daemon-reload")
        call(*self._CTL, "reset-failed", units.UNIT_NAME)

    def status(self) -> ServiceStatus:
        self.require()
        shown = call(*self._CTL, "show", units.UNIT_NAME).stdout
        keys = dict(line.split("=", 1) for line in shown.splitlines() if "=" in line)
        running = keys.get("ActiveState") in ("active", "reloading")
        state = keys.get("SubState", "")
        detail = keys.get("StatusText", "") if running else _IN_PLAIN_WORDS.get(state, state)
        if not running and keys.get("ExecMainStatus") == "78":
            detail = "its config is bad: see `inboxd run --check`"
        pid = int(keys.get("MainPID", 0)) or None
        has_exited = keys.get("ExecMainCode", "0") != "0"
        code = int(keys.get("ExecMainStatus", 0)) if has_exited else None
        installed = os.path.exists(self.path)
        return ServiceStatus(installed, running, pid, detail, self.path, self.logs, code)

    def advice(self) -> str | None:
        with suppress(OSError, KeyError):
            if os.path.exists(f"/var/lib/systemd/linger/{getpass.getuser()}"):
                return None
        return "It stops when you log out. To keep it running (lingering): loginctl enable-linger"
