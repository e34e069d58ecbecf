"""Which mail a listener's sends follow from, so that they join its thread and loops are slowed."""

import threading
from collections.abc import Sequence

from inboxd.engine.pacing import Pacer
from inboxd.engine.run import Run
from inboxd.mailbox import receipts
from inboxd.values.lineage import Origin
from inboxd.values.outcome import INTERRUPTED, Outcome


class Following:
    """A listener has no handler whose end would show what it sent, so each claim looks back."""

    def __init__(self, pacer: Pacer, state_dir: str) -> None:
        self.origin: Origin | None = None
        self.receipt: str | None = None  # once another program does the sending
        self._pacer, self._state_dir = pacer, state_dir
        self._uncounted: Sequence[Run] = ()
        self._lock = threading.Lock()

    def share(self) -> str:
        self.receipt = self.receipt or receipts.new_receipt(self._state_dir)
        return self.receipt

    def follow(self, runs: Sequence[Run]) -> None:
        with self._lock:
            self._count_sends()
            self._uncounted = runs
            self.origin = Origin.of([run.events[0] for run in runs]) if runs else None
            if self.receipt:
                receipts.leave_origin(self.receipt, self.origin)

    def _count_sends(self) -> None:
        from_outside = self.receipt and receipts.collect(self.receipt)
        if from_outside or (self.origin and self.origin.has_sent):
            for run in self._uncounted:
                self._pacer.has_sent(run, Origin.of(run.events))
            self._uncounted = ()

    def objections(self, runs: Sequence[Run]) -> dict[Run, Outcome]:
        """The runs to put back. What is behind one that is slowed goes back too, to keep order."""
        found: dict[Run, Outcome] = {}
        slowed = set()
        with self._lock:
            if runs:
                self._count_sends()
            for run in runs:
                if run.inbox in slowed:
                    found[run] = INTERRUPTED
                elif outcome := self._pacer.objection(run, Origin.of(run.events)):
                    found[run] = outcome
                    if outcome.kind == "held":
                        slowed.add(run.inbox)
        return found
