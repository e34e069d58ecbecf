"""Keeping untrusted text harmless on its way to a terminal, XML or JSON."""

import json
import os
import re

# Characters that move a cursor, reorder a line or cannot be encoded.
_HIDDEN = "\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
_SEQUENCE = r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)"
_NOT_FOR_TERMINALS = f"{_SEQUENCE}|[\x00-\x08\x0b-\x1f{_HIDDEN}]"
_NOT_IN_XML = "[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ufffe\uffff]"


def encodable(text: str) -> str:
    """`text` with U+FFFD for each lone surrogate."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def printable(text: str) -> str:
    """`text` without control codes, but for newlines and tabs."""
    return re.sub(_NOT_FOR_TERMINALS, "", encodable(text))


def spelt_out(text: str) -> str:
    """`text` with an escape for each character that would not show, but for newlines and tabs."""
    return re.sub(
        f"[\x00-\x08\x0b-\x1f\u200b\u200e\u200f\u2060\ufeff{_HIDDEN}]",
        lambda found: found[0].encode("unicode_escape").decode(),
        text,
    )


def one_line(text: str, width: int = 1000) -> str:
    """A line that is cut ends in an ellipsis."""
    for part in (text[: width * 8], text):  # the start is nearly always enough to fill the line
        if len(line := " ".join(printable(part).split())) > width:
            return line[: width - 1] + "…"
    return line


def escape_xml(text: str, *, attribute: bool = False) -> str:
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    if attribute:
        text = text.replace('"', "&quot;").replace("\n", "&#10;")
    return re.sub(_NOT_IN_XML, "\ufffd", encodable(text))


def json_line(value: object) -> str:
    """One line of JSON that is safe on a terminal and always encodes as UTF-8."""
    line = json.dumps(value, ensure_ascii=False, default=str)
    if line.isascii() and "\x7f" not in line:
        return line
    return re.sub(f"[{_HIDDEN}]", lambda found: f"\\u{ord(found[0]):04x}", line)


def json_for_programs(value: object) -> str:
    """`json_line` with each `@` as an escape, which a parser reads as the same text.

    The line may be piped to a coding agent, which would put the file after an `@` before its model.
    INBOXD_STRICT_JSON puts U+FFFD for the lone surrogates that stop jq.
    """
    if os.environ.get("INBOXD_STRICT_JSON", "") not in ("", "0"):
        value = json.loads(encodable(json.dumps(value, ensure_ascii=False, default=str)))
    return json_line(value).replace("@", "\\u0040")


def counted(number: int, one: str, many: str = "") -> str:
    return f"{number} {one if number == 1 else many or one + 's'}"
