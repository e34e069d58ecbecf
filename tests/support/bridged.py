"""Two homes and a real nats-server on loopback, for the bridge's tests."""

import asyncio

import nats
import pytest

import inboxd
from lab.machines import PROGRAM, Machine, Server
from lab.sandbox import wait_for
from support import PROJECT, need


@pytest.fixture
def nats_server():
    need("nats-server", PROGRAM)


@pytest.fixture
def server(box, nats_server):
    return Server(box).start()


@pytest.fixture
def laptop(box):
    return Machine(box, "laptop")


@pytest.fixture
def hub(box):
    return Machine(box, "hub")


@pytest.fixture
def pair(server, laptop, hub):
    """`lead` lives on the laptop, and `worker` on the hub, which has no team yet."""
    inboxd.create_team("demo", "lead", **laptop.where)
    connect(laptop, hub, server.url)


def connect(laptop, hub, url, *flags):
    laptop.process = laptop.bridge(url, "lead@demo", *flags, wait=False)
    hub.process = hub.bridge(url, "worker@demo", *flags)
    laptop.process.logged("bridge_ready")
    for machine, other in ((laptop, "worker@demo"), (hub, "lead@demo")):
        wait_for(lambda m=machine, o=other: remote(m) and is_consumed(m, o))


def is_consumed(machine, address):
    rows = inboxd.status(**machine.where).subscriptions
    return any(each.running and address in each.inboxes for each in rows)


def remote(machine, team="demo"):
    found = (each for each in inboxd.list_teams(**machine.where) if each.name == team)
    return {name: where.host for each in found for name, where in each.remote.items()}


def post(machine, text="hello", to="worker@demo", sender="lead", **options):
    return inboxd.send(to, text, sender=sender, **machine.where, **options)[0]


def arrived(machine, count, member="worker", team="demo"):
    path = machine.inbox(member, team)
    wait_for(lambda: path.exists() and len(machine.entries(member, team)) >= count)
    return machine.entries(member, team)


def on_server(server, work):
    async def main():
        client = await nats.connect(server.url)
        try:
            return await work(client.jetstream())
        finally:
            await client.close()

    return asyncio.run(main())


@pytest.fixture
def released():
    """Starts a bridge of an earlier release."""

    def start(version, machine, address, url):
        need("scripts/install-released", (path := PROJECT / f".venv-{version}/bin/inboxd").exists())
        bridge = machine.spawn(path, "bridge", address, "--url", url, "--host", machine.name)
        bridge.logged("bridge_ready")
        return bridge

    return start


def named(machine, words):
    """Wait until both `status` and `doctor` say this."""
    wait_for(lambda: words in "".join(inboxd.status(**machine.where).errors), every=0.1)
    wait_for(lambda: words in "".join(f.problem for f in inboxd.doctor(**machine.where)), every=0.1)


def is_well(*machines):
    def findings():
        return [found for each in machines for found in inboxd.doctor(**each.where)]

    try:
        wait_for(lambda: not findings(), every=0.2)
    except AssertionError:
        pytest.fail(f"doctor still finds {findings()}")
