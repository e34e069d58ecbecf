"""NATS servers of our own, and homes that bridge through them."""

import json
import os
import shutil
import socket
import sys
import urllib.request
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from lab.sandbox import INBOXD, Process, Sandbox, wait_for, whole_lines

PROGRAM = shutil.which("nats-server", path=f"{os.environ['PATH']}:/usr/sbin")
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


class Server:
    def __init__(
        self, box: Sandbox, port: int | None = None, *flags: object, address: str = "127.0.0.1",
        via: Sequence[str] = (),
    ) -> None:  # fmt: skip
        """It starts with `start`. By default, it has JetStream, and neither TLS nor a login."""
        self._via = via
        self.port = port or free_ports(1)[0]
        self.url, self.name = f"nats://127.0.0.1:{self.port}", f"n{self.port}"
        self._box, self._address, self.flags = box, address, list(flags or ["-js"])
        self._folder = box.home / self.name
        self._folder.mkdir(exist_ok=True)
        self.data = self._folder / "jetstream"

    def start(self) -> "Server":
        assert PROGRAM, "needs nats-server"
        self.process = process = self._box.spawn(
            *self._via, PROGRAM, "-a", self._address, "-p", self.port, "-m", -1, "-n", self.name,
            "-sd", self._folder, "--ports_file_dir", self._folder, *self.flags,
        )  # fmt: skip
        wait_for(lambda: "is ready" in process.stderr.read_text() or process.popen.poll())
        assert process.popen.poll() is None, process.stderr.read_text()
        return self

    def wipe(self) -> None:
        """Kill it, and remove its data."""
        self.process.kill()
        shutil.rmtree(self.data)

    def throttled(self, bits_a_second: int) -> str:
        """The URL of a relay to it that carries no more than this."""
        program = Path(__file__).parent / "bench/distance.py"
        relay = self._box.spawn(sys.executable, "-P", program, self.port, 0.02, bits_a_second)
        return f"nats://127.0.0.1:{wait_for(lambda: whole_lines(relay.stdout))[0]}"

    def report(self) -> dict[str, Any]:
        """Its own account of the mail stream; empty if it has none."""
        with suppress(OSError, ValueError, LookupError, StopIteration):
            ports = self._folder / f"nats-server_{self.process.pid}.ports"
            port = json.loads(ports.read_text())["monitoring"][0].rpartition(":")[2]
            with DIRECT.open(f"http://127.0.0.1:{port}/jsz?streams=1", timeout=5) as answer:
                streams = json.load(answer)["account_details"][0]["stream_detail"]
            return next(each for each in streams if each["name"] == "INBOXD") | {"all": streams}
        return {}


def cluster(box: Sandbox, address: str = "127.0.0.1") -> list[Server]:
    ports = free_ports(6)
    routes = ",".join(f"nats://127.0.0.1:{port}" for port in ports[3:])
    shared = "-js", "--cluster_name", "c", "--routes", routes, "--no_advertise"
    return [
        Server(box, port, *shared, "--cluster", f"nats://127.0.0.1:{own}", address=address).start()
        for port, own in zip(ports[:3], ports[3:], strict=True)
    ]


class Machine(Sandbox):
    """Another home. Its processes end with those of the sandbox that it is in."""

    def __init__(self, box: Sandbox, name: str) -> None:
        (home := box.home / name).mkdir()
        super().__init__(home)
        self.name, self.processes = name, box.processes
        self.where: Any = {"roots": self.root, "state_dir": self.state}

    def bridge(
        self, url: str, *arguments: object, via: Sequence[str] = (), wait: bool = True
    ) -> Process:
        process = self.spawn(*via, INBOXD, "bridge", "--url", url, "--host", self.name, *arguments)
        if wait:
            process.logged("bridge_ready")
        return process


def own_network(box: Sandbox, addresses: Sequence[str], hosts: str) -> list[str]:
    """A network namespace with these addresses and this /etc/hosts. Returns a way to run in it."""
    (box.home / "hosts").write_text(hosts)
    steps = (
        "mount --bind hosts /etc/hosts", "ip link set lo up",
        *(f"ip address add {each}/32 dev lo" for each in addresses), "echo", "exec sleep 100000",
    )  # fmt: skip
    holder = box.spawn(
        "unshare", "--map-root-user", "--mount", "--net", "sh", "-ec", "; ".join(steps),
        env={"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"},
    )  # fmt: skip
    wait_for(lambda: whole_lines(holder.stdout) or holder.popen.poll())
    assert holder.popen.poll() is None, holder.stderr.read_text()
    spaces = "--user", "--preserve-credentials", "--mount", "--net", "--wd"
    return ["nsenter", "--target", str(holder.pid), *spaces]


def far_network(box: Sandbox) -> list[str]:
    """A second network namespace, at the end of the cable `near`. Returns a way to run in it.

    This one, which must be our own too, is 10.99.0.1 from there.
    """
    holder = box.spawn("unshare", "--net", "sleep", "100000")
    ours = Path("/proc/self/ns/net").readlink()
    wait_for(lambda: Path(f"/proc/{holder.pid}/ns/net").readlink() != ours)
    there = ["nsenter", "--target", str(holder.pid), "--net"]
    for via, line in (
        ([], f"link add near type veth peer name far netns {holder.pid}"),
        ([], "address add 10.99.0.1/24 dev near"),
        ([], "link set near up"),
        (there, "address add 10.99.0.2/24 dev far"),
        (there, "link set far up"),
    ):
        step = box.spawn(*via, "ip", *line.split())
        assert step.popen.wait() == 0, step.stderr.read_text()
    return there
