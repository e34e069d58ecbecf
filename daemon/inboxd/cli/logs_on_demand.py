"""Most commands log nothing, so structlog is imported only when one does."""

import logging


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from inboxd.engine import log
        from inboxd.service import logs

        logs.configure(logging.WARNING)
        event, fields = record.__dict__["inboxd"]
        getattr(log, record.levelname.lower())(event, **fields)


def install() -> None:
    logging.getLogger("inboxd").addHandler(_Handler(logging.WARNING))
