"""The one rule on whose mail a consumer may take: not that of a member that Claude Code runs."""

from inboxd.mailbox import files
from inboxd.mailbox.roster import is_run_by_claude
from inboxd.values.address import Inbox
from inboxd.values.errors import FileError, RefusedError
from inboxd.values.subscription import Selection


def would_steal(selection: Selection, inbox: Inbox) -> bool:
    """Raises FileError while the roster cannot be read."""
    return selection.mark_read and not selection.force and is_run_by_claude(inbox)


def is_known_to_steal(selection: Selection, inbox: Inbox) -> bool:
    """False while the roster cannot be read. The scheduler asks again before it delivers."""
    try:
        return would_steal(selection, inbox)
    except FileError:
        return False


def refuse_to_steal(selection: Selection, inbox: Inbox) -> None:
    if files.when_settled(lambda: would_steal(selection, inbox)):
        raise RefusedError(f"{explanation(inbox)}; look with --peek, or use --force")


def explanation(inbox: Inbox) -> str:
    return f"Claude Code runs {inbox} and reads that inbox itself, so this would steal its mail"
