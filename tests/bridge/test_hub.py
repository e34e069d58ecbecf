"""`inboxd hub` on the real nats-server, and a project's team on two machines."""

import subprocess

import psutil
import pytest

import inboxd
from inboxd.bridge.hub import Invitation
from inboxd.values.protocol import plain_text
from lab.machines import Machine, free_ports, own_network
from lab.sandbox import BIN, INBOXD, wait_for
from lab.sessions import Session, install_claude
from support import need, texts
from support.bridged import arrived, laptop, nats_server, post, remote, server  # noqa: F401

# ruff: noqa: F811 (the tests take the fixtures that are imported)


@pytest.fixture
def dev(box, nats_server):
    """Its name comes before the laptop's in the alphabet."""
    return Machine(box, "dev")


def start_hub(machine, listen=None, via=()):
    listen = listen or f"127.0.0.1:{free_ports(1)[0]}"
    (process := machine.spawn(*via, INBOXD, "hub", listen)).logged("hub_ready")
    process.listen = listen
    return process


def join(guest, host):
    return guest.run("bridge", "--join", "-", input=host.run("hub", "--invite").stdout)


def bridge(machine, *members, via=()):
    process = machine.spawn(*via, INBOXD, "bridge", *members, "--host", machine.name)
    process.logged("bridge_ready")
    return process


def init(machine):
    install_claude(machine)
    (shop := machine.home / "shop").mkdir()
    line = [INBOXD, "init", "--as", "ada", "--agent", "claude"]
    subprocess.run(line, cwd=shop, env=machine.env, check=True, capture_output=True)
    return shop


def test_five_commands_share_a_team_with_tls_and_a_login(box, dev, laptop, namespaces):
    need("nsenter")
    via = own_network(box, ["10.99.0.5"], "127.0.0.1 localhost\n")
    inboxd.create_team("shop", "ada", **laptop.where)
    hub = start_hub(dev, "4222", via)
    invited = dev.run("hub", "--invite", via=via)
    assert "10.99.0.5:4222" in invited.stderr
    laptop.run("bridge", "--join", "-", input=invited.stdout)
    bridges = [bridge(each, "*@shop", via=via) for each in (laptop, dev)]
    wait_for(lambda: remote(dev, "shop") == {"ada": "laptop"})
    post(dev, "green", to="ada@shop", sender="ci")
    assert texts(arrived(laptop, 1, "ada", "shop")) == ["green"]

    token = Invitation.parse(invited.stdout).token
    said = "".join(each.stderr.read_text() for each in (hub, *bridges))
    commands = [each.cmdline() for each in psutil.Process(hub.pid).children()]
    assert token not in f"{said}{commands}{laptop.run('status').stdout}"
    for secret in (dev.state / "hub", laptop.state / "invitation"):
        assert secret.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("wrong", "said"), [("token", "refused the login"), ("certificate", "cannot be reached safely")]
)
def test_another_hubs_token_or_certificate_gets_no_connection(dev, laptop, wrong, said):
    start_hub(dev)
    real, other = (
        vars(Invitation.parse(each.run("hub", "--invite", *port).stdout))
        for each, port in ((dev, ()), (laptop, ["4222"]))
    )
    laptop.run("bridge", "--join", "-", input=Invitation(**real | {wrong: other[wrong]}).line)
    assert said in laptop.run("bridge", "ada@shop", code=1).stderr


def test_a_killed_hub_starts_again_with_its_mail_and_its_invitations(dev, laptop):
    inboxd.create_team("demo", "lead", **laptop.where)
    hub = start_hub(dev)
    join(laptop, dev)
    far, _ = bridge(dev, "worker@demo"), bridge(laptop, "lead@demo")
    wait_for(lambda: remote(laptop))
    far.stop()
    post(laptop, "before")
    wait_for(lambda: all(laptop.flags()))
    assert "running already" in dev.run("hub", hub.listen, code=1).stderr
    hub.kill()  # its server lives on
    again = start_hub(dev, hub.listen)
    post(laptop, "after")
    bridge(dev, "worker@demo")
    assert texts(arrived(dev, 2)) == ["before", "after"]
    (its_server,) = psutil.Process(again.pid).children()
    assert (again.stop(), its_server.is_running()) == (0, False)


def test_the_service_runs_the_hub_and_a_bridge_to_it(dev, laptop):
    table = f'[hub]\nlisten = "127.0.0.1:{free_ports(1)[0]}"\n[bridge]\nmembers = ["worker@demo"]\n'
    dev.config.write_text(table)
    dev.env["INBOXD_CONFIG"] = str(dev.config)
    assert "the hub on 127.0.0.1" in dev.run("run", "--check").stdout
    assert "The hub is not running" in dev.run("doctor", code=1).stdout
    service = dev.start("run")
    service.logged("bridge_ready")
    psutil.Process(service.pid).children()[0].kill()
    service.logged("hub_ready", 2)
    inboxd.create_team("demo", "lead", **laptop.where)
    join(laptop, dev)
    bridge(laptop, "lead@demo")
    wait_for(lambda: remote(laptop))
    post(laptop)
    assert texts(arrived(dev, 1)) == ["hello"]


def test_a_port_in_use_and_a_missing_server_are_each_one_line(dev, server, namespaces):
    assert "address already in use" in dev.run("hub", f"127.0.0.1:{server.port}", code=1).stderr
    hidden = *namespaces, "sh", "-c", f'mount -t tmpfs none /usr/sbin; PATH={BIN} exec "$@"', "sh"
    assert "apt install nats-server" in dev.run("hub", "4222", via=hidden, code=1).stderr


def test_an_invitation_may_be_wrapped_but_not_cut_and_is_never_quoted(dev, laptop):
    assert "give the hub's port" in dev.run("hub", "--invite", code=2).stderr
    line = dev.run("hub", "--invite", "box.lan:4222").stdout.strip()
    for text, said in ((line[:-40], "cut short"), ("hello", "no invitation")):
        result = laptop.run("bridge", "--join", "-", input=text, code=2)
        assert said in result.stderr and line[20:60] not in result.stderr
    assert "standard input" in laptop.run("bridge", "--join", line, code=2).stderr
    assert not (laptop.state / "invitation").exists()
    wrapped = "\ufeffHere it is: " + "\r\n".join(
        line[at : at + 72] for at in range(0, len(line), 72)
    )
    assert "box.lan:4222" in laptop.run("bridge", "--join", "-", input=wrapped).stdout
    inside = dev.run("hub", "--invite", "4222", env={"CODEX_THREAD_ID": "1"}, code=1)
    assert inside.stdout == ""


@pytest.fixture
def shared(dev, laptop):
    """Both have the project, and so a person called ada. The laptop's bridge is the first."""
    _, dev.shop = init(laptop), init(dev)
    start_hub(dev)
    join(laptop, dev)
    laptop.process = bridge(laptop, "*@shop")
    dev.process = bridge(dev, "*@shop")


def test_whoever_has_a_member_keeps_it(shared, dev, laptop):
    assert "ada@shop lives on laptop" in dev.process.logged("person_elsewhere")["cause"]
    for machine in (laptop, dev):
        machine.process.stop()
    for machine in (dev, laptop):
        bridge(machine, "*@shop")
    post(dev, "for the person", to="ada@shop", sender="ci")
    assert texts(arrived(laptop, 1, "ada", "shop")) == ["for the person"]
    assert remote(dev, "shop")["ada"] == "laptop" and "ada" not in remote(laptop, "shop")


def states_on(machine):
    return {row.member: row.state for row in inboxd.status(**machine.where).inboxes}


def test_a_closed_session_leaves_on_both_sides_and_late_mail_is_told_of(shared, dev, laptop):
    with Session(dev, dev.shop, "one"):
        (name,) = wait_for(lambda: [n for n, s in states_on(laptop).items() if s == "idle"])
        laptop.process.stop()
    wait_for(lambda: name not in states_on(dev))
    task = post(laptop, "Add /orders", to=f"{name}@shop", sender="ada", task=True)
    post(laptop, "by the way", to=f"{name}@shop", sender="ada")
    bridge(laptop, "*@shop")
    arrived(laptop, 2, "ada", "shop")
    wait_for(lambda: name not in states_on(laptop))
    (stalled,) = inboxd.tasks(**laptop.where)
    assert (stalled.id, stalled.state, "set aside" in stalled.cause) == (task.id, "stalled", True)
    with pytest.raises(inboxd.NotFoundError):
        post(laptop, to=f"{name}@shop", sender="ada")

    dev.process.kill()
    bridge(dev, "*@shop")
    with Session(dev, dev.shop, "one") as resumed:
        wait_for(lambda: "Add /orders" in resumed.prompt())
        (there,) = inboxd.tasks(**dev.where)
        resumed.use("reply", id=there.id, text="Added")
        arrived(laptop, 3, "ada", "shop")
    words = [plain_text(each) for each in inboxd.log("ada@shop", **laptop.where)]
    assert sorted(word[:14] for word in words) == ["Added", "Your task to c", "inboxd: claude"]
    assert inboxd.tasks(**laptop.where) == []
