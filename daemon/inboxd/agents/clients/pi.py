"""pi: an extension, in plugins/pi/, turns its events into calls like hooks', and reports proof."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from inboxd.agents.calls import Json
from inboxd.agents.clients.arguments import Arguments
from inboxd.agents.clients.base import (
    SERVER_NAME,
    Client,
    FileChange,
    Launch,
    Plan,
    Site,
    plugin_files,
)
from inboxd.agents.terminal.courier import Courier, Moment


class PiCourier(Courier):
    reports_batches = True
    shows_lines_at = (Moment.PROMPT, Moment.BEFORE_TOOL, Moment.TOOL, Moment.END)


class Pi(Client):
    name = title = "pi"
    tried = "1.11.0"
    moments: ClassVar = {
        "SessionStart": Moment.START,
        "Prompt": Moment.PROMPT,
        "BeforeTool": Moment.BEFORE_TOOL,
        "AfterTools": Moment.TOOL,
        "Stop": Moment.END,
        "Idle": Moment.IDLE,
        "Refusal": Moment.REFUSAL,
        "Retry": Moment.RETRY,
        "Proof": Moment.PROOF,
    }
    courier = PiCourier
    tool_prefix = f"mcp__{SERVER_NAME.replace('-', '_')}__"
    wakes_by_monitor = True
    path_variables = ("PI_CODING_AGENT_DIR",)
    needs = ()  # its extension is a copy, and runs no hook

    def is_one_shot(self, args: Sequence[str]) -> bool:
        return Arguments.of(args, ("-e",)).has("-p", "--print")

    @staticmethod
    def home(env: Mapping[str, str]) -> Path:
        return Path(env.get("PI_CODING_AGENT_DIR") or Path.home() / ".pi/agent").absolute()

    def _extension(self, folder: Path, **settings: object) -> dict[Path, str | Json]:
        names = {"serverName": SERVER_NAME, "toolPrefix": self.tool_prefix}
        return plugin_files(self.name, folder, **names, **settings)

    def set_up_user(self, site: Site, home: Path) -> list[FileChange]:
        files = self._extension(
            home / "extensions/inboxd", sessions=site.sessions, server=site.mcp_server,
            projects=list(site.worktrees),
        )  # fmt: skip
        return [FileChange(*each) for each in files.items()]

    def plan(self, launch: Launch) -> Plan:
        folder = launch.folder / "extension"
        files = self._extension(folder, sessions=str(launch.folder), server=launch.mcp_server)
        return Plan([launch.program, "-e", str(folder / "index.js"), *launch.args], files=files)

    def resuming(self, session: str) -> list[str]:
        return ["--session", session]
