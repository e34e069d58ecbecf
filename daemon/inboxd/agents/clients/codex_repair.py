"""Mends a Codex config that release 0.3 damaged.

Where a file had a dotted key such as `mcp_servers.docs.command`, that release put its table right
below it. Codex then ignored the keys after that, such as `sandbox_mode`.
"""

import re

from inboxd.agents.clients.base import SERVER_NAME
from inboxd.agents.clients.toml_text import BOM, Statement, parsed, statements

_TRUST_KEYS = {"enabled", "trusted_content_hash", "trusted_hash"}
_SERVER_KEYS = {
    "args", "auth", "bearer_token", "bearer_token_env_var", "command", "cwd",
    "default_tools_approval_mode", "disabled_tools", "enabled", "enabled_tools", "env",
    "env_http_headers", "env_vars", "environment_id", "http_headers", "http_headers_helper",
    "http_headers_helper_env_vars", "name", "oauth", "oauth_resource", "omit_tools_from",
    "required", "scopes", "startup_readiness", "startup_timeout_ms", "startup_timeout_sec",
    "supports_parallel_tool_calls", "tool_input_schema_max_bytes", "tool_timeout_sec", "tools",
    "url",
}  # fmt: skip


def _keys_allowed_in(table: tuple[str, ...]) -> set[str]:
    """None, for a table of a kind that we never write."""
    if table == ("mcp_servers", SERVER_NAME):
        return _SERVER_KEYS
    return _TRUST_KEYS if table[:-1] == ("hooks", "state") else set()


def _is_swallowed(statement: Statement) -> bool:
    """`tools` is also a key of the top level. A server's has a table for each tool."""
    key = statement.key
    if key[:1] == ("tools",):
        return "approval_mode" not in statement.text
    return bool(key) and key[0] not in _keys_allowed_in(statement.table)


def with_swallowed_keys_freed(text: str) -> str:
    """Our tables move to the end, so that the keys in them fall back to where they were."""
    body = text.removeprefix(BOM)
    if parsed(body) is None:
        return text
    newline = "\r\n" if "\r\n" in body else "\n"
    staying: list[Statement] = []
    moving: list[Statement] = []
    dotted: set[str] = set()  # the parents that have a dotted key in the user's latest table
    is_damaged = False
    for each in statements(body if body.endswith("\n") else body + newline):
        if not (_keys_allowed_in(each.table) and each.table[0] in dotted):
            dotted = (
                set() if each.is_header else dotted | set(each.path[:1] if each.key[1:] else ())
            )
            staying.append(each)
        elif each.path and not _is_swallowed(each):
            moving.append(each)
            if each.is_header and staying[-1].text == newline:
                staying.pop()
        else:
            is_damaged |= bool(each.key)
            staying.append(each)
    if not is_damaged:
        return text
    result = ""
    for each in staying:
        # The user may have missed a swallowed key, and set it again above. That one counts.
        is_a_repeat = each.key and _keys_allowed_in(each.table) and not parsed(result + each.text)
        result += re.sub(r"(?m)^(?=.)", "# ", each.text) if is_a_repeat else each.text
    with_keys = {each.table for each in moving if each.key}
    result += "".join(newline * e.is_header + e.text for e in moving if e.table in with_keys)
    return text.removesuffix(body) + result if parsed(result) is not None else text
