"""Timestamps as entries carry them, and durations as people type them."""

import math
import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta

from inboxd.values.errors import UsageError

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_PART = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(ms|[smhdw])\s*")
_DAY_AND_MONTH = re.compile(r"\d\d?[/.-]\d\d?(?!\d)")
_YEAR_5000 = 1e11
FURTHEST_AHEAD = 3653 * 86400.0  # ten years


def format_timestamp(moment: float) -> str:
    text = datetime.fromtimestamp(moment, UTC).isoformat(timespec="milliseconds")
    return text.removesuffix("+00:00") + "Z"


def parse_timestamp(value: object) -> float | None:
    """Epoch seconds from ISO 8601 (local time if it has no zone) or from an epoch number."""
    if isinstance(value, bool) or not isinstance(value, (str, int, float)):
        return None
    try:
        if isinstance(value, str) and not value.replace(".", "", 1).isdigit():
            moment = datetime.fromisoformat(value.strip().upper()).timestamp()
        else:
            moment = float(value)
            for _ in ("milli", "micro", "nano"):
                if moment > _YEAR_5000:
                    moment /= 1000
    except (ValueError, OverflowError, OSError):
        return None
    return moment if 0 <= moment <= _YEAR_5000 else None


def parse_zoned(value: object) -> float | None:
    """Epoch seconds from ISO 8601 with a zone, which alone means the same on every machine."""
    if isinstance(value, str):
        with suppress(ValueError, OverflowError):
            if (moment := datetime.fromisoformat(value.upper())).tzinfo:
                return moment.timestamp()
    return None


def parse_duration(value: object) -> float:
    """Seconds from a number, or from text such as `90`, `1.5s` or `2h30m`."""
    text = str(value).strip().lower()
    try:
        seconds = float(text)
    except ValueError:
        parts = _PART.findall(text)
        whole = parts and not _PART.sub("", text)
        seconds = sum(float(n) * _SECONDS[unit] for n, unit in parts) if whole else math.nan
    if not 0 <= seconds < _YEAR_5000:
        raise UsageError(f"{value!r} is not a duration: write seconds, or 30s, 5m, 2h, 7d")
    return seconds


When = str | float | timedelta | datetime


class ClockTime(float):
    """Epoch seconds, where a plain float would be seconds ago."""


def parse_since(value: object) -> float | None:
    """A ClockTime, or how many seconds to look back. None is without end."""
    return _parse_when(value, time.min)


def parse_until(value: object) -> float | None:
    """Like `parse_since`, but a date with no time means the end of that day."""
    return _parse_when(value, time.max)


def moment_of(when: float, now: float) -> float:
    return float(when) if isinstance(when, ClockTime) else now - when


def parse_after(value: object, now: float) -> float:
    """Epoch seconds, from a duration or a time ahead. A date with no time means its start."""
    return _parse_ahead(value, time.min, now)


def parse_expiry(value: object, now: float) -> float:
    """Like `parse_after`, but a date with no time means the end of that day."""
    return _parse_ahead(value, time.max, now)


def _parse_ahead(value: object, time_of_day: time, now: float) -> float:
    given = value.total_seconds() if isinstance(value, timedelta) else value
    moment: float | None
    try:
        moment = now + parse_duration(given)
    except UsageError:
        is_negative = re.match(r"-\.?\d", str(given).strip())
        moment = 0 if is_negative else _parse_clock_time(given, time_of_day)
    if moment is None:
        raise UsageError(
            f"{value!r} is not a duration such as 20m, or a time such as 14:30, tomorrow 9:00 or"
            " 2027-01-04"
        )
    if moment < now:
        hint = f"; write 'tomorrow {value}'" if re.match(r"\d\d?:", str(value)) else ""
        raise UsageError(f"{str(value)!r} is in the past{hint}")
    if moment > now + FURTHEST_AHEAD:
        raise UsageError(f"{str(value)!r} is over ten years ahead; a bare number is of seconds")
    return moment


def _parse_when(value: object, time_of_day: time) -> float | None:
    word = str(value).strip().lower()
    if word in ("all", "now"):
        return None if word == "all" else 0.0
    with suppress(UsageError):
        return parse_duration(value)
    if (moment := _parse_clock_time(value, time_of_day)) is None:
        raise UsageError(
            f"{value!r} is not all, now, a duration such as 2h, or a time such as yesterday,"
            " 2026-12-24 or 14:30"
        )
    return moment


def _parse_clock_time(value: object, time_of_day: time) -> ClockTime | None:
    word = str(value).strip().lower()
    if _DAY_AND_MONTH.match(word):
        raise UsageError(
            f"{value!r} is an ambiguous date, since the day or the month may come first:"
            " write YEAR-MONTH-DAY, such as 2026-12-24"
        )
    for name, days_ago in (("today", 0), ("yesterday", 1), ("tomorrow", -1)):
        word = word.replace(name, str(date.today() - timedelta(days_ago)))
    # Python wants two digits for the hour, and a time alone is today's.
    word = re.sub(r"(^| )(\d:)", r"\g<1>0\2", word)
    word = f"{date.today()} {word}" if re.match(r"\d\d:", word) else word
    with suppress(ValueError, OverflowError, OSError):
        if re.fullmatch(r"[\d-]+", word):
            return ClockTime(datetime.combine(date.fromisoformat(word), time_of_day).timestamp())
        return ClockTime(datetime.fromisoformat(word.upper()).timestamp())
    return None


def format_duration(seconds: float) -> str:
    """The largest whole unit, for people: `45s`, `3m`, `2d`."""
    unit = next((unit for unit in "dhm" if seconds >= _SECONDS[unit]), "s")
    return f"{max(0, int(seconds / _SECONDS[unit]))}{unit}"
