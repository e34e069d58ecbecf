"""inboxd watches the JSON inboxes of agent teams and delivers each new message, at least once.

Only the names here are public. Each is imported on first use, so that `send` starts quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from inboxd.api.asking import aask, ask
    from inboxd.api.compacting import Compaction, acompact, compact
    from inboxd.api.conversation import alog, log
    from inboxd.api.doctor import adoctor, doctor
    from inboxd.api.doctor.finding import Finding
    from inboxd.api.listening import Listener, listen
    from inboxd.api.poller import Poller
    from inboxd.api.reading import aack, ack, aread, read
    from inboxd.api.recovery import adrop, aretry, drop, retry
    from inboxd.api.sending import PartlySentError, areply, asend, reply, send
    from inboxd.api.status import Status, astatus, status
    from inboxd.api.story import Story, awhy, why
    from inboxd.api.teams import (
        acreate_team,
        adelete_team,
        ajoin_team,
        aleave_team,
        alist_teams,
        ashow_team,
        create_team,
        delete_team,
        join_team,
        leave_team,
        list_teams,
        show_team,
    )
    from inboxd.mailbox.teams import Team
    from inboxd.values.errors import (
        ConfigError,
        FileError,
        InboxdError,
        NotFoundError,
        RefusedError,
        Reject,
        Retry,
        TimedOutError,
        UsageError,
    )
    from inboxd.values.event import Event, to_xml

_HOMES = {
    "api.asking": "ask aask",
    "api.compacting": "Compaction compact acompact",
    "api.conversation": "log alog",
    "api.doctor": "doctor adoctor",
    "api.doctor.finding": "Finding",
    "api.listening": "Listener listen",
    "api.poller": "Poller",
    "api.reading": "read aread ack aack",
    "api.recovery": "retry aretry drop adrop",
    "api.sending": "PartlySentError send asend reply areply",
    "api.status": "Status status astatus",
    "api.story": "Story why awhy",
    "api.teams": "create_team acreate_team delete_team adelete_team list_teams alist_teams"
    " show_team ashow_team join_team ajoin_team leave_team aleave_team",
    "mailbox.teams": "Team",
    "values.errors": "InboxdError UsageError NotFoundError TimedOutError ConfigError"
    " RefusedError FileError Reject Retry",
    "values.event": "Event to_xml",
}
__all__ = [
    "Compaction", "ConfigError", "Event", "FileError", "Finding", "InboxdError", "Listener",
    "NotFoundError", "PartlySentError", "Poller", "RefusedError", "Reject", "Retry", "Status",
    "Story", "Team", "TimedOutError", "UsageError", "aack", "aask", "ack", "acompact",
    "acreate_team", "adelete_team", "adoctor", "adrop", "ajoin_team", "aleave_team",
    "alist_teams", "alog", "aread", "areply", "aretry", "asend", "ashow_team", "ask", "astatus",
    "awhy", "compact", "create_team", "delete_team", "doctor", "drop", "join_team", "leave_team",
    "list_teams", "listen", "log", "read", "reply", "retry", "send", "show_team", "status",
    "to_xml", "why",
]  # fmt: skip


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # so that a type checker still catches a misspelt name

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names.split():
                value = globals()[name] = getattr(import_module(f"inboxd.{home}"), name)
                return value
        raise AttributeError(f"module 'inboxd' has no attribute {name!r}")
