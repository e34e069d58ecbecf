"""Everything that inboxd raises, and the three exceptions that a callback may raise."""

from collections.abc import Iterable


class InboxdError(Exception):
    """The root of our errors. The text is one line that names the cause."""

    exit_code = 1


class UsageError(InboxdError, ValueError):
    """An argument makes no sense, whatever is on disk."""

    exit_code = 2


class NotFoundError(InboxdError):
    """There is no such team, member, message or subscription."""

    exit_code = 3


class TeamNotFoundError(NotFoundError):
    """The team is not there, so trying again is pointless."""


class TimedOutError(InboxdError, TimeoutError):
    """No answer came in time."""

    exit_code = 4


class ConfigError(InboxdError):
    """The config file cannot be used."""

    exit_code = 78


class RefusedError(InboxdError):
    """Going ahead would do harm or pass a limit. Nothing was changed."""


class FileError(InboxdError):
    """A file cannot be read, locked or written. It is as it was."""


class UnsettledError(FileError):
    """Another program seems to be at work on the file: look again in a moment."""


class DamagedError(FileError):
    """The file has been unparsable for too long to be in mid-write."""


class TooCostlyError(DamagedError):
    """Parsing the file would take far more time or memory than mail ever needs."""


class ForeignLayoutError(FileError):
    """The team's mail is kept in a way that we neither read nor write."""


class JournalError(FileError):
    """The journal cannot be used just now."""


class JournalBusyError(JournalError):
    """Another process kept the journal locked for as long as we waited."""


class JournalReplacedError(JournalError):
    """The journal was set aside or removed, so what was known of it is void."""


class Reject(InboxdError):
    """Raise in a callback to make the delivery dead at once."""


class Retry(InboxdError):
    """Raise in a callback to fail this attempt and run the next in `after` seconds."""

    def __init__(self, reason: str = "", *, after: float | None = None) -> None:
        if after is not None and not 0 <= after < float("inf"):
            raise UsageError(f"after must be a number of seconds, not {after!r}")
        super().__init__(reason)
        self.after = after


class Hold(InboxdError):
    """Raise in a callback to try again in a second, using up no attempt. `status` shows why.

    With `unseen`, the callback vouches that it has not used the mail, so that can be unsent.
    """

    unseen = False  # a subclass may not call our __init__

    def __init__(self, *reason: object, unseen: bool = False) -> None:
        super().__init__(*reason)
        self.unseen = unseen


def nearest(name: str, known: Iterable[str], likeness: float = 0.6) -> str | None:
    """The known name that `name` is most likely a typo of."""
    import difflib  # only errors need it

    by_lower = {candidate.lower(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=likeness)
    return by_lower[matches[0]] if matches else None


def did_you_mean(name: str, known: Iterable[str]) -> str:
    match = nearest(name, known)
    return f"; did you mean {match!r}?" if match else ""


def missing_extra(feature: str, extra: str) -> InboxdError:
    return InboxdError(
        f"{feature} needs the extra inboxd[{extra}]: in inboxd's source folder,"
        " install '.[all]' with pip, `pipx install --force` or `uv tool install`"
    )
