"""Settings for the calls that carry mail, which a typo in the config must not stop."""

from collections.abc import Iterator
from contextlib import contextmanager

from inboxd.engine import log
from inboxd.mailbox.settings import Settings, Where, resolve, resolve_despite_errors
from inboxd.values.errors import ConfigError, NotFoundError, TeamNotFoundError


@contextmanager
def mail_settings(where: Where, *, by_id: bool = False) -> Iterator[Settings]:
    """With a broken config, what is right in it is used, and the defaults for the rest.

    If the team or the message is then not found, the config is the likely cause, and is raised.
    """
    broken = None
    try:
        settings = resolve(where)
    except ConfigError as error:
        if where.get("config"):
            raise
        settings, broken = resolve_despite_errors(where), error
    try:
        yield settings
    except NotFoundError as error:
        if broken and (by_id or isinstance(error, TeamNotFoundError)):
            raise broken from None
        raise
    if broken:
        log.warning("config_ignored", cause=str(broken))
