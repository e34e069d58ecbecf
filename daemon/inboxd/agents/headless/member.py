"""One member with no terminal, across its conversations: its row in `status`, and its requests."""

from collections import Counter

from inboxd import Event, InboxdError, Where
from inboxd.agents.approvals import Approvals
from inboxd.agents.calls import Json
from inboxd.agents.chatter import Chatter
from inboxd.agents.headless.turn import Turn, request_for, title_of
from inboxd.agents.member_row import MemberRow
from inboxd.values.lineage import HANDLING, Origin
from inboxd.values.protocol import note_of
from inboxd.values.quotes import Quotes
from inboxd.values.text import one_line


class HeadlessMember:
    def __init__(self, row: MemberRow, approver: str | None, where: Where) -> None:
        self.row, self._approver, self._where = row, approver, where
        self.chatter = Chatter()
        self.may_have_quiet_mail = True  # an earlier process may have left some
        self.left_quiet: set[str] = set()  # ids of the quiet mail that waits for a turn
        self.latest_mail: list[Event] = []  # what the last turn to begin was given
        self.refusals = 0  # by its API, in a row
        self.given: set[str] = set()  # ids of mail whose turn failed, so that it comes again
        self.urgent_at: dict[str, float] = {}  # when the turn for each urgent message began
        self._doing: dict[str, str] = {}  # by the id of each turn's message
        self._dialogs = Counter[str]()  # open requests, by the call's title

    def note_doing(self, event: Event, doing: str) -> None:
        if self._doing.get(event.id) != doing:
            self._doing[event.id] = doing
            self.show()

    def note_refused(self, said: str) -> None:
        """The agent's words go in the row, which unlike a delivery's reason is never logged.

        The row is in a file that `unsend --erase` cannot change, so it must not quote mail.
        """
        self.refusals += 1
        self.row.refusal = one_line(Quotes(self.latest_mail).removed_from(said), 300)

    def note_ended(self, event: Event) -> None:
        self._doing.pop(event.id, None)
        self.show()

    def show(self) -> None:
        calls = ", ".join(self._dialogs)
        dialog = calls and f"it waits for {self._approver} to permit {calls}; see `inboxd requests`"
        doing = "; ".join(self._doing.values())
        self.row.show(dialog=dialog, is_refused=bool(self.refusals), doing=doing)

    async def permit(self, event: Event, turn: Turn, call: Json) -> bool:
        """Whether the agent may make this call, in the turn that `event` began."""
        if cause := await self._objection_to(call, event):
            turn.rejections.append(f"inboxd: {title_of(call)} was not permitted: {cause}.")
        return not cause

    async def _objection_to(self, call: Json, event: Event) -> str | None:
        approver, title = (self._approver or "").removesuffix(f"@{event.team}"), title_of(call)
        if not approver:
            return "this member has no `approvals_to`"
        if approver == event.member:
            return "a member cannot approve its own requests"
        HANDLING.set(
            Origin.of([event])
        )  # this task comes from the SDK, and may have an older turn's
        self._dialogs[title] += 1
        self.show()
        try:
            approvals = Approvals(event.address, approver, self._where)
            verdict = await approvals.verdict_on(*request_for(call))
        except InboxdError as error:
            return f"{approver} could not be asked: {error}"
        finally:
            self._dialogs -= Counter([title])
            self.show()
        if not verdict:
            return f"the verdict was not from {approver}"
        if not verdict.approved:
            return f"{approver} refused it: {note_of(verdict) or 'no reason was given'}"
        return None
