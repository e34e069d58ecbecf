"""What an agent runs as its hook: `python -I -S hook.py SESSIONS KEY`.

SESSIONS is the folder of the running sessions, and KEY says how to find this one in it. The hook
passes its input to that session's host and prints the answer. It runs at every tool call, so it
imports nothing slow. Whatever goes wrong, it prints nothing and exits 0, so the turn goes on.

../calls.py is the other end, and describes what is sent.

Do not move this file: each project's agents have its path, and Codex trusts a hook by its text.
"""

import _socket
import os
import sys
import time

_VARIABLES = (
    b"HOME", b"CLAUDE_PID", b"CLAUDE_CONFIG_DIR", b"CLAUDE_CODE_SESSION", b"QWEN_CODE_MESSAGING",
)  # fmt: skip
_PATIENCE = 5.0  # so that a stopped or stuck host does not hold up the agent
_HOST_STARTS_WITHIN = 20.0  # its imports can take many seconds on a busy machine


def _write(data: bytes) -> None:
    while data:
        data = data[os.write(1, data) :]


def _call(payload: bytes) -> bytes:
    """Only the variables that a client reads are sent, since the rest may hold keys."""
    env = (b"%b=%b" % pair for pair in os.environb.items() if pair[0].startswith(_VARIABLES))
    fields = [b"%d" % os.getppid(), *env]
    return b"\0".join([*fields, b"", payload, b""])


def _relay_to_session(sessions: str, key: str, payload: bytes) -> None:
    """A session's start comes before its courier listens, so that call is left in a file."""
    if "INBOXD_NO_TERMINAL" in os.environ:  # an `agent` hook runs it, so it is a member already
        return
    if key == "thread":
        spelling = b'"session_id":' if b'"session_id":' in payload else b'"sessionId":'
        session = payload.partition(spelling)[2].split(b'"')[1].decode()
    else:
        session = os.environ.get(key) or str(os.getppid())
    folder = f"{sessions}/{session[-12:].replace('/', '')}"
    if b'"UserPromptSubmit"' in payload and os.path.exists(f"{folder}.shown"):
        os.utime(f"{folder}.shown")  # of an agent's open conversations, this one has the screen
    is_start = b'"SessionStart"' in payload and len(payload) < 8192
    # A one-shot run cannot be woken later, so its prompt waits for the host that `launch` set up.
    deadline = time.monotonic() + _HOST_STARTS_WITHIN
    while not is_start and os.path.exists(starting := f"{sessions}/starting"):
        if time.monotonic() > deadline:
            os.unlink(starting)  # the host may never come, and later hooks need not wait as well
        time.sleep(0.02)
    # A first prompt may open a dialog before the host is up. Claude Code shows it while we wait.
    is_a_dialog = key == "CLAUDE_PID" and b'"hook_event_name":"PermissionRequest"' in payload
    while is_a_dialog and os.path.exists(f"{folder}.start") and time.monotonic() < deadline:
        time.sleep(0.05)
    try:
        _relay(f"{folder}/socket", payload)
    except (FileNotFoundError, ConnectionRefusedError):
        if is_start:
            os.makedirs(sessions, 0o700, exist_ok=True)
            with open(
                os.open(f"{folder}.new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb"
            ) as file:
                file.write(_call(payload))
            os.rename(f"{folder}.new", f"{folder}.start")


def _relay(path: str, payload: bytes) -> None:
    host, pending = _socket.socket(_socket.AF_UNIX), b""
    host.settimeout(_PATIENCE)
    host.connect(path)
    host.sendall(_call(payload))
    while chunk := host.recv(65536):
        *answers, pending = (pending + chunk).split(b"\0")
        for answer in answers:
            if answer:
                _write(answer + b"\n")
                host.sendall(b"!")
            else:
                host.settimeout(None)


def main() -> None:
    try:
        _relay_to_session(sys.argv[1], sys.argv[2], sys.stdin.buffer.read())
    finally:
        os._exit(0)


if __name__ == "__main__":
    main()
