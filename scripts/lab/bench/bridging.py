"""The delay that the bridge adds, and its rate with few machines, with many and from afar."""

import asyncio
import os
import random
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from statistics import median

import nats

import inboxd
from lab.bench.measure import Row, append, cpu_seconds, entries, ms, read_line, talking
from lab.machines import Machine, Server, cluster
from lab.sandbox import scratch, wait_for

_MEMBERS_A_MACHINE, _MESSAGES = 5, 4000
_MOST_ADDED = 0.01  # the target for the delay on loopback, in seconds
_NEARBY, _DISTANT = 0.002, 0.02  # round trips to a server, in seconds


async def _bare(url: str, replicas: int, role: str) -> None:
    """A fetch that waits in one process, and a publish in another for each line of its input."""
    js = (await nats.connect(url)).jetstream()
    await js.add_stream(
        name="BARE", subjects=["bare"], retention="workqueue", num_replicas=replicas
    )
    waiting = await js.pull_subscribe("bare", "bare") if role == "fetch" else None
    print("ready", flush=True)
    while waiting:
        (message,) = await waiting.fetch(1, timeout=60)
        print(time.monotonic() - float(message.data.split()[0]), flush=True)
        await message.ack()
    with open("go") as orders:
        while await asyncio.to_thread(orders.readline):
            await js.publish("bare", f"{time.monotonic()} {'x' * 500}".encode())


@contextmanager
def _url_of(server: Server, round_trip: float) -> Iterator[str]:
    if not round_trip:
        yield server.url
        return
    with talking(sys.executable, "-m", "lab.bench.distance", server.port, round_trip) as relay:
        yield f"nats://127.0.0.1:{int(read_line(relay))}"


def _delays(replicas: int, round_trip: float) -> list[float]:
    """Medians for a callback on this machine, for one on the other, and for bare JetStream."""
    with scratch() as box, ExitStack() as stack:
        server = cluster(box)[0] if replicas > 1 else Server(box).start()
        url = stack.enter_context(_url_of(server, round_trip))
        alone, near, far = (Machine(box, name) for name in ("alone", "near", "far"))
        alone.put([])
        near.bridge(url, "lead@demo", "--replicas", replicas)
        far.bridge(url, "worker@demo")
        wait_for(lambda: near.inbox().exists() and far.inbox().exists())
        os.mkfifo(go := box.home / "go")
        orders = os.open(go, os.O_RDWR)

        def start(*argv: object) -> int:
            read_line(output := stack.enter_context(talking(*argv)))
            return output

        receiver = sys.executable, "-m", "lab.bench.receivers", "consumer", "-"
        here, there = (
            start("env", f"HOME={each.home}", f"INBOXD_STATE_DIR={each.state}", *receiver)
            for each in (alone, far)
        )
        program = "env", "-C", box.home, f"PYTHONPATH={os.getcwd()}", sys.executable, "-m", __name__
        fetched, _ = (start(*program, url, replicas, role) for role in ("fetch", "publish"))
        rounds = []
        for _ in range(201):  # in turn, so that a change in the machine's speed falls on all alike
            row = []
            for machine, output in ((alone, here), (near, there)):
                written = append(machine.inbox())
                row.append(float(read_line(output)) - written)
                time.sleep(random.uniform(0.02, 0.07))
            os.write(orders, b"\n")
            rounds.append([*row, float(read_line(fetched))])
            time.sleep(random.uniform(0.02, 0.07))
        return list(map(median, zip(*rounds[1:], strict=True)))


def _rate(count: int) -> tuple[float, float]:
    """Messages a second, and the bridges' share of the processor time that this took."""
    with scratch() as box:
        server = Server(box).start()
        machines = [Machine(box, f"m{number}") for number in range(count)]
        names = {m: [f"{m.name}-{n}" for n in range(_MEMBERS_A_MACHINE)] for m in machines}
        bridges = [m.bridge(server.url, *(f"{n}@demo" for n in names[m])) for m in machines]
        remote = (count - 1) * _MEMBERS_A_MACHINE
        for each in machines:
            wait_for(lambda m=each: _remote_members(m) == remote, 120, 0.5)
        time.sleep(5)  # for the consumers to take the last of those up
        # Each member's mail comes from the machine before its own.
        routes = [(machines[at - 1], m, name) for at, m in enumerate(machines) for name in names[m]]
        each_way = _MESSAGES // len(routes)
        pids = [server.process.pid, *(each.pid for each in bridges)]
        before, started = [*map(cpu_seconds, pids)], time.monotonic()
        for source, _, name in routes:
            source.put(entries(each_way), name)
        for _, target, name in routes:
            wait_for(lambda t=target, n=name: len(t.entries(n)) == each_way, 300, 0.1)
        took = time.monotonic() - started
        used = [cpu_seconds(pid) - earlier for pid, earlier in zip(pids, before, strict=True)]
        return each_way * len(routes) / took, sum(used[1:]) / sum(used)


def _distant_rate(count: int = 500) -> float:
    """Messages a second from one inbox's backlog."""
    with scratch() as box, _url_of(Server(box).start(), _DISTANT) as url:
        near, far = Machine(box, "near"), Machine(box, "far")
        near.bridge(url, "lead@demo")
        far.bridge(url, "worker@demo")
        wait_for(lambda: near.inbox().exists() and far.inbox().exists())
        started = time.monotonic()
        near.put(entries(count))
        wait_for(lambda: len(far.entries()) == count, 300, 0.05)
        return count / (time.monotonic() - started)


def _remote_members(machine: Machine) -> int:
    return sum(len(team.remote) for team in inboxd.list_teams(**machine.where))


def bridge() -> Iterator[Row]:
    for replicas, round_trip in ((3, 0), (1, 0), (1, _NEARBY), (1, _DISTANT)):
        servers = "three replicas" if replicas > 1 else "one server"
        servers += f" {ms(round_trip)} away" if round_trip else " on loopback"
        local, crossed, bare = _delays(replicas, round_trip)
        added = crossed - local
        target = ("", None) if round_trip else (f" ({ms(_MOST_ADDED)})", added <= _MOST_ADDED)
        yield Row(
            f"delay that the bridge adds, {servers}", f"{ms(crossed)} in all",
            f"a bare publish and fetch {ms(bare)}", ms(added) + target[0], target[1],
        )  # fmt: skip
    for count in (2, 20):
        rate, share = _rate(count)
        what = f"the bridge, {count} machines of {_MEMBERS_A_MACHINE} members"
        yield Row(
            what, f"{rate:.0f} messages a second", "", f"{share:.0%} of the CPU in the bridges"
        )
    what = f"the bridge, one inbox, the server {ms(_DISTANT)} away"
    yield Row(what, f"{_distant_rate():.0f} messages a second", "", "")


if __name__ == "__main__":
    asyncio.run(_bare(sys.argv[1], int(sys.argv[2]), sys.argv[3]))
