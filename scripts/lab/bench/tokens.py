"""The bytes of our own that a model is sent, beside hcom's."""

import json
import subprocess
from collections.abc import Iterator

import inboxd
from lab.bench.measure import Row
from lab.bench.sending import installed_peers
from lab.sandbox import INBOXD, scratch, wait_for
from lab.sessions import Session, install_claude

_TEXT = "Please review the last commit."
_OFFLINE = "unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"


def our_bytes() -> dict[str, int]:
    """As Claude Code gets them in a project. The words that an answer quotes are not ours."""
    with scratch() as box:
        install_claude(box)
        (folder := box.home / "shop").mkdir()
        init = [INBOXD, "init", "--as", "ada", "--agent", "claude"]
        subprocess.run(init, cwd=folder, env=box.env, check=True, capture_output=True)
        with Session(box, folder, "one") as session:
            address = session.address
            sizes = {"primer": len(session.prompt().encode())}
            inboxd.send(address, _TEXT, sender="codex-3f9a", task=True)
            sizes["task"] = len(wait_for(session.prompt).encode()) - len(_TEXT)
            (question,) = json.loads(session.use("send_message", to="ada", text=_TEXT))
            inboxd.reply(question["id"], _TEXT)
            sizes["answer"] = len(wait_for(session.prompt).encode()) - 2 * len(_TEXT)
            keys = "name", "description", "inputSchema"
            tools = [{key: each[key] for key in keys} for each in session.declared_tools()]
            return sizes | {"tools": len(json.dumps(tools, separators=(",", ":")))}


def _hcoms_bytes() -> tuple[int, int]:
    """Of what it prints around a message, and of its instructions, which stand in for tools."""
    with installed_peers() as peers, scratch():

        def hcom(*args: str) -> bytes:
            return subprocess.check_output(
                [*_OFFLINE, peers / "hcom", *args], stderr=subprocess.DEVNULL
            )

        _, primer = (hcom("start", "--as", name) for name in ("alice", "bob"))
        hcom("send", "@bob", "--name", "alice", "--", _TEXT)
        return len(hcom("listen", "1", "--name", "bob").strip()), len(primer)


def tokens() -> Iterator[Row]:
    ours, (delivery, primer) = our_bytes(), _hcoms_bytes()
    for kind, what in (("task", "a short task"), ("answer", "its answer")):
        yield Row(
            f"our words around {what}", f"{ours[kind]} bytes",
            f"hcom {delivery - len(_TEXT)} bytes", "200 bytes", ours[kind] <= 200,
        )  # fmt: skip
    yield Row(
        "the tools and the primer, in every request",
        f"{ours['tools']:,} and {ours['primer']:,} bytes", f"hcom's primer {primer:,} bytes",
        "tools: 4,050 bytes", ours["tools"] <= 4050,
    )  # fmt: skip
