# The one list of what inboxd exports. __init__.py reads it too.

from inboxd.api.answering import (
    Request as Request,
    areply as areply,
    arequests as arequests,
    reply as reply,
    requests as requests,
)
from inboxd.api.ask import (
    PartlyAnsweredError as PartlyAnsweredError,
    aask as aask,
    aask_all as aask_all,
    ask as ask,
    ask_all as ask_all,
)
from inboxd.api.calls import asettings as asettings, settings as settings
from inboxd.api.history import (
    Compaction as Compaction,
    acompact as acompact,
    adrop as adrop,
    alog as alog,
    aretry as aretry,
    ashow as ashow,
    compact as compact,
    drop as drop,
    log as log,
    retry as retry,
    show as show,
)
from inboxd.api.importer import Importer as Importer
from inboxd.api.listen import Listener as Listener, listen as listen
from inboxd.api.observer import Observer as Observer, Snapshot as Snapshot
from inboxd.api.read import aack as aack, ack as ack, aread as aread, read as read
from inboxd.api.send import PartlySentError as PartlySentError, asend as asend, send as send
from inboxd.api.status import (
    InboxStatus as InboxStatus,
    Reporter as Reporter,
    Status as Status,
    SubscriptionStatus as SubscriptionStatus,
    astatus as astatus,
    status as status,
)
from inboxd.api.tasks import (
    Task as Task,
    aclose_tasks as aclose_tasks,
    atasks as atasks,
    close_tasks as close_tasks,
    tasks as tasks,
)
from inboxd.api.teams import (
    Membership as Membership,
    Rosters as Rosters,
    acreate_team as acreate_team,
    adelete_team as adelete_team,
    ajoin_team as ajoin_team,
    aleave_team as aleave_team,
    alist_teams as alist_teams,
    ashow_team as ashow_team,
    create_team as create_team,
    delete_team as delete_team,
    join_team as join_team,
    leave_team as leave_team,
    list_teams as list_teams,
    show_team as show_team,
)
from inboxd.api.unsend import (
    TooLateError as TooLateError,
    Unsending as Unsending,
    aunsend as aunsend,
    unsend as unsend,
)
from inboxd.api.why import (
    Attempt as Attempt,
    DeliveryStory as DeliveryStory,
    Story as Story,
    awhy as awhy,
    why as why,
)
from inboxd.handlers.hooks import HookOptions as HookOptions
from inboxd.mailbox.remotes import Remote as Remote
from inboxd.mailbox.settings import Limits as Limits, Settings as Settings, Where as Where
from inboxd.mailbox.teams import Team as Team
from inboxd.service.doctor import Finding as Finding, adoctor as adoctor, doctor as doctor
from inboxd.service.hooks import Poller as Poller
from inboxd.values.errors import (
    ConfigError as ConfigError,
    FileError as FileError,
    Hold as Hold,
    InboxdError as InboxdError,
    NotFoundError as NotFoundError,
    RefusedError as RefusedError,
    Reject as Reject,
    Retry as Retry,
    TimedOutError as TimedOutError,
    UsageError as UsageError,
)
from inboxd.values.event import Event as Event, to_xml as to_xml
from inboxd.values.subscription import (
    FilterOptions as FilterOptions,
    SubscriptionOptions as SubscriptionOptions,
)
