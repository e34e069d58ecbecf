"""A server on another host needs TLS and a login. The hosts are in a namespace of our own."""

import re
import subprocess

import pytest
from test_bridge_limits import need_version

import inboxd
from lab.machines import Server, own_network
from lab.sandbox import wait_for
from support import need, texts
from support.bridged import arrived, named, post

FAR = "10.99.0.1"
HOSTS = f"127.0.0.1 localhost both\n127.0.1.1 myself\n{FAR} hub both hub.localhost\n"
TLS = 'tls {cert_file: "cert", key_file: "key"}\n'
CLIENT_CERTIFICATE = 'tls {cert_file: "cert", key_file: "key", ca_file: "cert", verify: true}\n'
LOGIN = "authorization {users: [{user: u, password: s3cret}]}\n"
NO_TLS, NO_LOGIN = "has no TLS", "lets anybody in"


@pytest.fixture
def there(box, namespaces, nats_server):
    need("openssl"), need("nsenter")
    subprocess.run(
        "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test"
        f" -addext subjectAltName=DNS:hub,IP:{FAR}",
        shell=True, check=True, capture_output=True,
    )  # fmt: skip
    return own_network(box, [FAR], HOSTS)


@pytest.fixture
def serve(box, there):
    """Starts a server that logs all that it is sent."""

    def start(config="", port=4222, flags=("-js",)):
        (path := box.home / f"{port}.conf").write_text(config)
        return Server(box, port, *flags, "-V", "-c", path, address="0.0.0.0", via=there).start()

    return start


def heard_from_the_bridge(server):
    return bool(re.search(r'\[CONNECT .*"name": ?"inboxd"', server.process.stderr.read_text()))


def refusal(box, there, url, *flags):
    said = box.run("bridge", "a@b", "--url", url, *flags, code=1, via=there).stderr
    assert ("--trusted-network" in said, said.count("\n"), "s3cret" in said) == (True, 1, False), (
        said
    )
    return said


@pytest.mark.parametrize(
    "url",
    [
        "hub",
        f"tls://{FAR}",
        "localhost,hub",
        "both",
        "hub.localhost",
        "unknown",
        "[fd00::1]",
        "a..b",
    ],
)
def test_another_host_with_no_login_is_refused_even_while_it_is_away(box, there, url):
    assert "no login is given" in refusal(box, there, url)


@pytest.mark.parametrize("host", ["localhost", "myself", "127.9.9.9", "0.0.0.0"])
def test_loopback_needs_neither_under_any_name(laptop, there, serve, host):
    server = serve()
    bridge = laptop.bridge(host, "a@b", via=there)
    assert (bridge.logs("bridge_unencrypted"), heard_from_the_bridge(server)) == ([], True)


@pytest.mark.parametrize(
    ("config", "scheme", "lack"),
    [
        ("", "nats", NO_TLS),
        (LOGIN, "nats", NO_TLS),
        (LOGIN, "tls", NO_TLS),
        (TLS, "tls", NO_LOGIN),
        (TLS + LOGIN + "no_auth_user: u", "tls", NO_LOGIN),
        (CLIENT_CERTIFICATE + "allow_non_tls: true", "tls", NO_LOGIN),
    ],
)
def test_a_server_that_lacks_either_is_refused_and_gets_no_login(
    box, there, serve, config, scheme, lack
):
    server = serve(config)
    assert f"hub:4222 {lack}" in refusal(box, there, f"{scheme}://u:s3cret@hub", "--tls-ca=cert")
    assert not heard_from_the_bridge(server)


@pytest.mark.parametrize(("config", "lack"), [(LOGIN, NO_TLS), (TLS, NO_LOGIN)])
def test_one_open_server_among_several_is_enough(box, there, serve, config, lack):
    serve(TLS + LOGIN), serve(config, 4223)
    urls = "u:s3cret@hub,hub:4223,hub:4224"
    assert f"hub:4223 {lack}" in refusal(box, there, urls, "--tls-ca=cert")


@pytest.mark.parametrize(
    ("config", "url", "flags"),
    [
        (TLS + LOGIN, "nats://u:s3cret@hub", ""),
        (TLS + LOGIN, "tls://u:s3cret@hub,tls://hub:4224", ""),
        (TLS + LOGIN + "allow_non_tls: true", "nats://u:s3cret@hub", ""),
        (CLIENT_CERTIFICATE, "tls://hub", "--tls-cert=cert --tls-key=key"),
    ],
)
def test_a_server_that_has_both_is_taken(box, laptop, there, serve, config, url, flags):
    serve(config)
    laptop.env["SSL_CERT_FILE"] = str(box.home / "cert")
    assert laptop.bridge(url, "a@b", *flags.split(), via=there).stop() == 0


@pytest.mark.parametrize(("config", "lack"), [(LOGIN, NO_TLS), (TLS, NO_LOGIN)])
def test_a_server_that_is_open_when_it_first_answers_is_refused(laptop, there, serve, config, lack):
    bridge = laptop.bridge("u:s3cret@hub", "a@b", "--tls-ca=cert", via=there, wait=False)
    assert "is away" in bridge.logged("fault")["cause"]
    server = serve(config)
    assert (bridge.popen.wait(60), server.data.joinpath("$G").exists()) == (1, False)
    assert lack in bridge.stderr.read_text()


@pytest.mark.parametrize(("config", "lack"), [(LOGIN, NO_TLS), (TLS, NO_LOGIN)])
def test_mail_waits_while_a_restarted_server_is_open(laptop, hub, there, serve, config, lack):
    server = serve(TLS + LOGIN)
    for machine, member in ((laptop, "lead@demo"), (hub, "worker@demo")):
        machine.bridge("u:s3cret@hub", member, "--tls-ca=cert", via=there)
    wait_for(laptop.inbox().exists)
    server.process.stop()
    server = serve(config)
    post(laptop, "for-no-stranger")
    named(laptop, lack)
    server.process.stop()
    assert "PUB inboxd.mail" not in server.process.stderr.read_text()
    server = serve(TLS + LOGIN)
    wait_for(lambda: "PUB inboxd.mail" in server.process.stderr.read_text())
    assert texts(arrived(hub, 1)) == ["for-no-stranger"]


def test_a_server_that_shakes_hands_first_is_checked_too(box, laptop, there, serve):
    need_version(2, 10)
    first, verifying = (
        tls.replace("}", ", handshake_first: true}") for tls in (TLS, CLIENT_CERTIFICATE)
    )
    serve(first), serve(first + LOGIN, 4223), serve(verifying, 4224)
    assert NO_LOGIN in refusal(box, there, "u:s3cret@hub", "--tls-ca=cert")
    flags = "--tls-ca=cert", "--tls-cert=cert", "--tls-key=key"
    for url in ("u:s3cret@hub:4223", "hub:4224"):
        assert laptop.bridge(url, "a@b", *flags, via=there).stop() == 0


def test_a_server_on_loopback_does_not_lead_on_to_its_cluster(laptop, there, serve):
    routes = ",".join(f"nats://127.0.0.1:{port}" for port in (6222, 6223, 6224))
    shared = "-js", "--cluster_name=c", f"--routes={routes}", "--cluster"
    near, *others = (
        serve(f"client_advertise: '{FAR}:{port}'", port, (*shared, f"nats://127.0.0.1:{route}"))
        for port, route in ((4222, 6222), (4223, 6223), (4224, 6224))
    )
    bridge = laptop.bridge("localhost", "a@b", via=there)
    near.process.kill()
    bridge.logged("fault")
    near.start()
    bridge.logged("bridge_ready", times=2)
    assert [heard_from_the_bridge(each) for each in others] == [False, False]


def test_a_trusted_network_needs_neither(laptop, hub, there, serve):
    serve()
    bridge = laptop.bridge("hub", "lead@demo", "--trusted-network", via=there)
    assert "hub:4222" in bridge.logged("bridge_unencrypted")["cause"]
    hub.config.write_text('[bridge]\nmembers = "worker@demo"\nurl = "hub"\ntrusted_network = true')
    hub.spawn(*there, "inboxd", "bridge", "--config", hub.config)
    wait_for(laptop.inbox().exists)
    post(laptop)
    assert texts(arrived(hub, 1)) == ["hello"]


def test_in_the_service_an_open_server_is_a_fault_and_the_hooks_go_on(box, demo, there, serve):
    serve(LOGIN)
    box.config.write_text('[bridge]\nmembers = "lead@demo"\nurl = "u:s3cret@hub"')
    service = box.start("run", "--config", box.config, via=there)
    assert NO_TLS in service.logged("fault")["cause"]
    wait_for(lambda: any("trusted_network" in found.problem for found in inboxd.doctor()))
    assert service.stop() == 0
