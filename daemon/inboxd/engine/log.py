"""Structured logs: through structlog if the program has configured it, else through `logging`.

Unconfigured, structlog prints to stdout, which may be a host's protocol channel.
"""

import logging
import sys
from functools import partial
from typing import Any

from inboxd.values.text import json_line

_stdlib = logging.getLogger("inboxd")
_stdlib.addHandler(logging.NullHandler())


def _emit(level: int, event: str, **fields: Any) -> None:
    structlog = sys.modules.get("structlog")
    # Another thread may be halfway through importing it.
    if getattr(structlog, "is_configured", bool)() and structlog:
        logger = structlog.get_logger("inboxd")
        getattr(logger, logging.getLevelName(level).lower())(event, **fields)
    elif _stdlib.isEnabledFor(level):
        _stdlib.log(level, "%s %s", event, json_line(fields), extra={"inboxd": (event, fields)})


info = partial(_emit, logging.INFO)
warning = partial(_emit, logging.WARNING)
error = partial(_emit, logging.ERROR)
