"""Where the config and the state folder are by default.

This is not left to platformdirs, whose releases disagree about `XDG_*` on macOS: upgrading it
would leave a journal behind. Wherever one of them put a file, it is found here.
"""

import os
import sys
from contextlib import suppress

JOURNAL = "journal.sqlite3"


def _folders(variable: str, on_linux: str) -> list[str]:
    """Where a file may be. A new one goes in the first."""
    usual = "~/Library/Application Support" if sys.platform == "darwin" else on_linux
    folders = [os.path.expanduser(usual)]
    if named := os.environ.get(variable, "").strip():
        if sys.platform != "darwin" and os.path.isabs(named):
            folders = []
        folders.append(os.path.abspath(named))
    return [os.path.join(folder, "inboxd") for folder in folders]


def default_config() -> str:
    """The one that exists, or else where it would go."""
    paths = [f"{folder}/config.toml" for folder in _folders("XDG_CONFIG_HOME", "~/.config")]
    if sys.platform == "darwin":
        paths.append(os.path.expanduser("~/.config/inboxd/config.toml"))
    return next(filter(os.path.lexists, paths), paths[0])


def default_state_dir() -> str:
    def last_used(folder: str) -> float:
        times = [0.0]
        for name in (JOURNAL, f"{JOURNAL}-wal"):
            with suppress(OSError):
                times.append(os.path.getmtime(f"{folder}/{name}"))
        return max(times)

    return max(_folders("XDG_STATE_HOME", "~/.local/state"), key=last_used)
