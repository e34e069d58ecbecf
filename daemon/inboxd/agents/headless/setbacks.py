"""What has gone wrong in one conversation since its last good turn, and what to try next.

A request that an API refuses stays in the conversation, and spoils every later one. But the cause
may as well be the message, or the quiet mail beside it. So each is left out in turn, and the old
conversation is replaced only once a turn has gone well without it. This does no input or output.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from inboxd import Event

MOST_LOADS = 5  # with the rests between them, these take more than a minute


@dataclass
class Setbacks:
    loads: int = 0  # tries in a row that have not loaded the conversation
    has_failed_a_turn: bool = False
    afresh: set[str] = field(default_factory=set)  # ids of mail that gets a new conversation
    withheld: dict[str, Sequence[Event]] = field(default_factory=dict)  # quiet mail, by the same

    def blames_another(self, event: Event, quiet: Sequence[Event], *, was_at_once: bool) -> bool:
        """Note a failed turn. If the fault may be another's, the next try leaves that out.

        A turn that has called a tool did not fail at once, and shows that its prompt was accepted.
        """
        is_again, self.has_failed_a_turn = self.has_failed_a_turn, True
        if not (is_again and was_at_once):
            return False
        if event.id not in self.afresh:
            self.afresh.add(event.id)
            return True
        if quiet:
            self.withheld[event.id] = quiet
        return bool(quiet)
