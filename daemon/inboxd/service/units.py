"""The text of the systemd unit and the launchd agent."""

import os
import plistlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from inboxd.values.errors import ConfigError, UsageError

UNIT_NAME = "inboxd.service"
LAUNCHD_LABEL = "inboxd"
STOP_MARGIN = 10  # beyond the grace period, to record results and write flags
# Others can read the service's file, so these say where a login is, and none holds a secret.
_CARRIED_PATHS = (
    "PATH", "TMUX_TMPDIR", "XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_DATA_HOME", "XDG_CACHE_HOME",
    "NODE_EXTRA_CA_CERTS", "SSL_CERT_FILE",
)  # fmt: skip


class UnitSpec(NamedTuple):
    argv: Sequence[str]
    env: Mapping[str, str]
    grace: float
    startup_log: str  # only launchd uses it
    paths: Sequence[str] = ()  # what the service and its hooks must be able to read


def carried_over(environ: Mapping[str, str]) -> dict[str, str]:
    """What hooks need of the caller's environment, with no path left relative."""
    from inboxd.agents.clients import CLIENTS  # a running service is spared it

    of_paths = *_CARRIED_PATHS, *(key for each in CLIENTS.values() for key in each.path_variables)
    plain = "LANG", *(key for each in CLIENTS.values() for key in each.plain_variables)
    env = {key: environ[key] for key in (*of_paths, *plain) if environ.get(key)}
    for key in env.keys() & of_paths:
        parts = env[key].split(os.pathsep) if key == "PATH" else [env[key]]
        paths = (os.path.abspath(os.path.expanduser(part)) for part in parts if part)
        env[key] = os.pathsep.join(dict.fromkeys(paths))
    return env


def _quoted(word: str, *, dollars: bool = False) -> str:
    if not word.isprintable():
        raise UsageError(f"a unit file cannot hold {word!r}")
    escaped = word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    if dollars:  # only a command's arguments have variables expanded
        escaped = escaped.replace("$", "$$")
    return f'"{escaped}"' if any(character in word for character in " \"'\\;") else escaped


def systemd_unit(spec: UnitSpec) -> str:
    program, *arguments = spec.argv
    command = " ".join([_quoted(program), *(_quoted(word, dollars=True) for word in arguments)])
    env = "".join(f"Environment={_quoted(f'{k}={v}')}\n" for k, v in spec.env.items())
    return f"""\
# Written by `inboxd service install`, which overwrites it. Put changes in a drop-in.
[Unit]
Description=inboxd: delivers mail between agents
# A message that crashes the daemon needs restarts to run out of attempts.
StartLimitIntervalSec=0

[Service]
Type=notify
ExecStart={command}
ExecReload=/bin/sh -c 'kill -HUP "$$MAINPID"'
{env}SyslogIdentifier=inboxd
Restart=on-failure
RestartSec=2
RestartPreventExitStatus={ConfigError.exit_code}
WatchdogSec=30
# SIGTERM goes to the daemon alone, which lets running hooks finish.
KillMode=mixed
TimeoutStopSec={int(spec.grace) + STOP_MARGIN}

[Install]
WantedBy=default.target
"""


def launchd_plist(spec: UnitSpec) -> str:
    """Only errors from before the daemon is up go to launchd's file, which nothing rotates."""
    agent = {
        "Label": LAUNCHD_LABEL,
        "ProgramArguments": [*spec.argv, "--launchd"],
        "EnvironmentVariables": dict(spec.env),
        "StandardErrorPath": spec.startup_log,
        "RunAtLoad": True,
        "KeepAlive": {"SuccessfulExit": False},
        "ThrottleInterval": 2,
        "ExitTimeOut": int(spec.grace) + STOP_MARGIN,
        "ProcessType": "Interactive",  # anything less has its timers coalesced
    }
    return plistlib.dumps(agent, sort_keys=False).decode()


def launchd_log() -> str:
    return os.path.expanduser("~/Library/Logs/inboxd/inboxd.log")


def launchd_startup_log() -> str:
    return os.path.join(os.path.dirname(launchd_log()), "startup.log")
