"""A real ntfy server of our own, and what the app would do with it."""

import json
import os
import re
import shutil
import urllib.request
from contextlib import suppress
from pathlib import Path
from typing import Any

from lab.machines import DIRECT, free_ports
from lab.sandbox import INBOXD, Process, Sandbox, wait_for

_FETCHED = Path(__file__).parents[2] / ".venv-ntfy/bin"  # by .ci/run
PROGRAM = shutil.which("ntfy", path=f"{_FETCHED}:{os.environ['PATH']}")
Json = dict[str, Any]


class NtfyServer:
    """The app calls from 127.0.0.2, so that its requests count against no limit of inboxd's."""

    def __init__(self, box: Sandbox, *flags: object) -> None:
        self._box, self.flags, (port,) = box, flags, free_ports(1)
        self.url, self.topic = f"http://127.0.0.1:{port}", ""
        self.headers = {"X-Forwarded-For": "127.0.0.2"}

    def start(self) -> "NtfyServer":
        assert PROGRAM, "needs ntfy"
        self.process = self._box.spawn(
            PROGRAM, "serve", "--listen-http", self.url.removeprefix("http://"), "--base-url",
            self.url, "--cache-file", self._box.home / "ntfy.db", "--behind-proxy",
            "--visitor-request-limit-exempt-hosts", "127.0.0.2", *self.flags,
        )  # fmt: skip

        def is_up() -> bool:
            assert self.process.popen.poll() is None, self.process.stderr.read_text()
            with suppress(OSError):
                return bool(self._call(f"{self.url}/v1/health"))
            return False

        wait_for(is_up)
        return self

    def _call(self, url: str, body: str | None = None, headers: Json | None = None) -> str:
        data = None if body is None else body.encode()
        request = urllib.request.Request(url, data, self.headers | (headers or {}))
        with DIRECT.open(request, timeout=10) as answer:
            return str(answer.read().decode())

    def pair(self, box: Sandbox, *flags: object, url: str | None = None) -> Process:
        """Run `inboxd phone`, and subscribe to the topic that it prints."""
        process = box.spawn(INBOXD, "phone", url or self.url, *flags)
        process.logged("phone_ready")
        found = re.search(rf"{self.url}/(\w+)", process.stdout.read_text())
        assert found
        self.topic = found[1]
        return process

    def history(self) -> list[Json]:
        lines = self._call(f"{self.url}/{self.topic}/json?poll=1&since=all").split("\n")
        return [json.loads(line) for line in lines if line]

    def shown(self, words: str = "") -> list[Json]:
        """The notifications that are on the phone now, and have these words."""
        latest = {each.get("sequence_id", each["id"]): each for each in self.history()}
        ours = (each for each in latest.values() if each["event"] == "message" and "title" in each)
        return [each for each in ours if words in f"{each['title']} {each['message']}"]

    def alert(self, words: str, timeout: float = 40) -> Json:
        (found,) = wait_for(lambda: self.shown(words), timeout, every=0.1)
        return found

    def tap(self, alert: Json, label: str) -> None:
        (button,) = (each for each in alert["actions"] if each["label"] == label)
        self._call(button["url"], button["body"], button.get("headers"))

    def type(self, text: str, topic: str = "") -> None:
        self._call(f"{self.url}/{topic or self.topic}", text)
