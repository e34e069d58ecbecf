"""inboxd watches the JSON inboxes of agent teams and delivers each new message, at least once.

Only the names here are public. Each is imported on first use, so that `send` starts quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from inboxd.api.ask import PartlyAnsweredError, aask, aask_all, ask, ask_all
    from inboxd.api.calls import asettings, settings
    from inboxd.api.compact import Compaction, acompact, compact
    from inboxd.api.doctor import Finding, adoctor, doctor
    from inboxd.api.importer import Importer
    from inboxd.api.listen import Listener, listen
    from inboxd.api.log import alog, ashow, log, show
    from inboxd.api.observer import Observer, Snapshot
    from inboxd.api.poller import Poller
    from inboxd.api.read import aack, ack, aread, read
    from inboxd.api.reply import areply, reply
    from inboxd.api.reporter import Reporter
    from inboxd.api.requests import Request, arequests, requests
    from inboxd.api.retry import adrop, aretry, drop, retry
    from inboxd.api.rosters import Membership, Rosters
    from inboxd.api.send import PartlySentError, asend, send
    from inboxd.api.status import InboxStatus, Status, SubscriptionStatus, astatus, status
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
    from inboxd.api.unsend import TooLateError, Unsending, aunsend, unsend
    from inboxd.api.why import Attempt, DeliveryStory, Story, awhy, why
    from inboxd.handlers.hooks import HookOptions
    from inboxd.mailbox.settings import Limits, Settings, Where
    from inboxd.mailbox.teams import Team
    from inboxd.runtime.remotes import Remote
    from inboxd.values.errors import (
        ConfigError,
        FileError,
        Hold,
        InboxdError,
        NotFoundError,
        RefusedError,
        Reject,
        Retry,
        TimedOutError,
        UsageError,
    )
    from inboxd.values.event import Event, to_xml
    from inboxd.values.subscription import FilterOptions, SubscriptionOptions

_HOMES = {
    "api.ask": "PartlyAnsweredError ask aask ask_all aask_all",
    "api.unsend": "TooLateError Unsending unsend aunsend",
    "api.calls": "settings asettings",
    "api.compact": "Compaction compact acompact",
    "api.log": "log alog show ashow",
    "api.doctor": "Finding doctor adoctor",
    "api.importer": "Importer",
    "api.reporter": "Reporter",
    "api.rosters": "Rosters Membership",
    "api.listen": "Listener listen",
    "api.observer": "Observer Snapshot",
    "api.poller": "Poller",
    "api.read": "read aread ack aack",
    "api.reply": "reply areply",
    "api.requests": "Request requests arequests",
    "api.retry": "retry aretry drop adrop",
    "api.send": "PartlySentError send asend",
    "api.status": "Status InboxStatus SubscriptionStatus status astatus",
    "api.why": "Story DeliveryStory Attempt why awhy",
    "api.teams": "create_team acreate_team delete_team adelete_team list_teams alist_teams"
    " show_team ashow_team join_team ajoin_team leave_team aleave_team",
    "handlers.hooks": "HookOptions",
    "mailbox.settings": "Limits Settings Where",
    "mailbox.teams": "Team",
    "runtime.remotes": "Remote",
    "values.errors": "InboxdError UsageError NotFoundError TimedOutError ConfigError"
    " RefusedError FileError Hold Reject Retry",
    "values.event": "Event to_xml",
    "values.subscription": "FilterOptions SubscriptionOptions",
}
__all__ = [
    "Attempt", "Compaction", "ConfigError", "DeliveryStory", "Event", "FileError", "FilterOptions",
    "Finding", "Hold", "HookOptions", "Importer", "InboxStatus", "InboxdError", "Limits",
    "Listener", "Membership", "NotFoundError", "Observer", "PartlyAnsweredError", "PartlySentError",
    "Poller", "RefusedError", "Reject", "Remote", "Reporter", "Request", "Retry", "Rosters",
    "Settings", "Snapshot", "Status", "Story", "SubscriptionOptions", "SubscriptionStatus", "Team",
    "TimedOutError", "TooLateError", "Unsending", "UsageError", "Where", "aack", "aask", "aask_all",
    "ack", "acompact", "acreate_team", "adelete_team", "adoctor", "adrop", "ajoin_team",
    "aleave_team", "alist_teams", "alog", "aread", "areply", "arequests", "aretry", "asend",
    "asettings", "ashow", "ashow_team", "ask", "ask_all", "astatus", "aunsend", "awhy", "compact",
    "create_team", "delete_team", "doctor", "drop", "join_team", "leave_team", "list_teams",
    "listen", "log", "read", "reply", "requests", "retry", "send", "settings", "show", "show_team",
    "status", "to_xml", "unsend", "why",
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
