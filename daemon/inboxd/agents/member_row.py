"""What a coding agent's member is doing, as `status` is told."""

import subprocess
from contextlib import suppress

import anyio

from inboxd import Reporter
from inboxd.agents.clients.base import Client
from inboxd.agents.terminal.courier import StallReason
from inboxd.agents.terminal.ledger import LONGEST_REST, MOST_TRIES
from inboxd.journal.bulletins import MemberState

_CAUSES = {
    StallReason.NO_HOOKS: (
        "{title} has run none of inboxd's hooks; give it a prompt, and if that brings no mail, see"
        " whether a flag, a setting or a wrapper script turns hooks off"
    ),
    StallReason.OUT_OF_REACH: "{title} is idle and cannot be woken here; give it a prompt",
    StallReason.WAKE_NOT_SENT: "{title} cannot be woken, since {obstacle}; give it a prompt",
    StallReason.WAKE_IGNORED: "{title} starts no turn when it is woken{refusal}; give it a prompt",
    StallReason.SILENT: "{title} began a turn, and shows no sign of work; look at its window",
    StallReason.CUT_SHORT: (
        f"{MOST_TRIES} turns of {{title}} in a row were interrupted; give it a prompt"
    ),
}


def explain(stall: StallReason, client: Client, obstacle: str) -> str:
    refusal = client.wake_refusal and f", as {client.wake_refusal}"
    return _CAUSES[stall].format(title=client.title, obstacle=obstacle, refusal=refusal)


class MemberRow:
    """The member's row in `status`. Being slowed is not here, since the journal knows of that."""

    def __init__(self, me: str, agent: str, title: str, reporter: Reporter, folder: str) -> None:
        """`agent` is the name of its command, and `title` is what a sentence calls it."""
        self._me, self._agent, self._title, self._reporter = me, agent, title, reporter
        self.folder, self._branch = folder, ""
        self.shown = MemberState(agent=agent, folder=folder)
        self.stalled_by: str | None = None
        self.refusal = ""  # what the agent said of its API's last refusal

    async def find_branch(self) -> None:
        branch, command = "", ["git", "-C", self.folder, "branch", "--show-current"]
        with suppress(OSError), anyio.move_on_after(5):
            shown = await anyio.run_process(command, stdin=subprocess.DEVNULL, check=False)
            branch = shown.stdout.decode(errors="replace").strip()
        self._branch = branch

    def show(self, *, dialog: str | None, is_refused: bool, doing: str | None = None) -> None:
        """`dialog` says whose answer it waits for. `is_refused` is by the model's API."""
        reason, detail = None, doing
        if self.stalled_by:
            reason, detail = "no_hooks", self.stalled_by
        elif dialog:
            reason, detail = "dialog", dialog
        elif is_refused:
            reason = "limit"
            detail = (
                f"the API of {self._title} refuses it; waiting mail is tried again, at least every"
                f" {LONGEST_REST / 60:g} minutes"
            ) + (f". It says: {self.refusal.rstrip('.')}" if self.refusal else "")
        state = "busy" if doing else None
        self.shown = MemberState(state, reason, detail, self._agent, self.folder, self._branch)
        self._reporter.describe(self._me, **vars(self.shown))
