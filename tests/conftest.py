import json
import logging
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from hypothesis import HealthCheck, settings

import inboxd
from lab.sandbox import scratch
from support import need

pytest_plugins = ["support.bridged"]

settings.register_profile(
    "quick", deadline=None, database=None, derandomize=True, suppress_health_check=list(HealthCheck)
)
settings.register_profile(
    "deep", settings.get_profile("quick"), derandomize=False, max_examples=3000
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def box(monkeypatch):
    """Every test has a scratch HOME."""
    with scratch() as box:
        monkeypatch.chdir(box.home)
        yield box


@pytest.fixture
def demo(box):
    return inboxd.create_team("demo", "lead", ["worker", "other"])


@pytest.fixture
def logs(caplog):
    """`logs(name)` gives the fields of each such log event in this process."""
    caplog.set_level(logging.DEBUG, "inboxd")
    return lambda name: [
        r.inboxd[1] for r in caplog.records if getattr(r, "inboxd", "-")[0] == name
    ]


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture
def namespaces():
    """The start of a command that runs with mounts and limits of its own."""
    if sys.platform != "linux":
        pytest.skip("needs Linux")
    need("unshare")
    prefix = ["unshare", "--map-root-user", "--mount"]
    need("user namespaces", subprocess.run([*prefix, "true"], capture_output=True).returncode == 0)
    return prefix


@pytest.fixture
def unprivileged(request):
    """The start of a command that file permissions apply to, even if the tests run as root."""
    if os.getuid():
        return []
    request.getfixturevalue("namespaces")
    return ["unshare", "--user"]


@pytest.fixture
def webhook():
    """A loopback server that keeps what is posted, and first answers with its `failures`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(server.failures.pop(0) if server.failures else 200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.failures = [], []
        server.url = f"json://user:s3cret@127.0.0.1:{server.server_port}/s3cret"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def tmux(box):
    """Runs commands on a tmux server whose socket is in the scratch HOME."""
    need("tmux")
    box.env |= {"TMUX_TMPDIR": str(box.home), "LANG": "C.UTF-8"}
    os.environ.update(box.env)

    def run(*args, check=True):
        argv = ["tmux", "-u", "-f", os.devnull, *args]
        return subprocess.run(argv, env=box.env, check=check, capture_output=True, text=True).stdout

    yield run
    run("kill-server", check=False)
