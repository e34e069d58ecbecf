"""The bridge works within the limits of real servers and slow links, or refuses in one line."""

import re
import ssl
import subprocess

import pytest

import inboxd
from lab.machines import PROGRAM, Server, free_ports
from lab.sandbox import wait_for
from support import entry, need, texts
from support.bridged import arrived, connect, is_well, named, on_server, post, remote

pytestmark = pytest.mark.usefixtures("nats_server")

_MAIL = ["before", "x" * 200_000, *map(str, range(20))]


def configured(box, text):
    path = box.home / f"server-{len(box.processes)}.conf"
    path.write_text(text)
    return Server(box, None, "-c", path).start()


def account(limits="", jetstream="", permissions=""):
    user = f"{{user: u, password: p, permissions: {{{permissions}}}}}"
    inside = f"jetstream: {f'{{{jetstream}}}' if jetstream else 'enabled'}, limits: {{{limits}}}"
    return f"jetstream {{}}\nno_auth_user: u\naccounts {{A: {{{inside}, users: [{user}]}}}}"


def make_stream(server, **keys):
    usual = {"name": "INBOXD", "subjects": ["inboxd.mail.*"], "discard": "new"}
    on_server(server, lambda js: js.add_stream(**usual | {"retention": "workqueue"} | keys))


def need_version(*least):
    said = subprocess.run([PROGRAM, "-v"], capture_output=True, text=True).stdout
    if tuple(map(int, re.findall(r"\d+", said)[:2])) < least:
        pytest.skip(f"needs nats-server {least[0]}.{least[1]}")


def a_backlog_crosses(laptop, hub, url, *flags):
    connect(laptop, hub, url, *flags)
    hub.process.stop()
    laptop.put([entry(text) for text in _MAIL])
    wait_for(lambda: all(laptop.flags()) or inboxd.status(**laptop.where).errors, every=0.1)
    hub.bridge(url, "worker@demo", *flags)
    assert texts(arrived(hub, len(_MAIL))) == _MAIL
    is_well(laptop, hub)


@pytest.mark.parametrize(
    "config",
    [
        "max_payload: 4096\nmax_pending: 200000\n"
        "jetstream {limits {max_request_batch: 3, max_ack_pending: 2, duplicate_window: '1m'}}",
        account("max_payload: 10000", "max_bytes_required: true, max_file: 3M, max_ack_pending: 2"),
        account(jetstream="max_bytes_required: true, disk_max_stream_bytes: 500K"),
        account(jetstream="max_file: 120K"),
        "jetstream {max_file_store: 120K}",
    ],
    ids=["server", "account", "stream bytes", "full account", "full server"],
)
def test_mail_crosses_within_a_servers_and_an_accounts_limits(box, laptop, hub, config):
    a_backlog_crosses(laptop, hub, configured(box, config).url)


def test_a_message_crosses_that_is_larger_than_the_whole_stream(server, laptop, hub):
    make_stream(server, max_msg_size=20_000, max_bytes=100_000, storage="memory")
    a_backlog_crosses(laptop, hub, server.url)


def test_mail_crosses_within_a_streams_limits_on_consumers(server, laptop, hub):
    need_version(2, 10)
    from nats.js.api import StreamConsumerLimits

    make_stream(
        server, consumer_limits=StreamConsumerLimits(inactive_threshold=60, max_ack_pending=2)
    )
    a_backlog_crosses(laptop, hub, server.url)


def refusal(machine, url, *flags):
    said = machine.run("bridge", "lead@demo", "--url", url, *flags, code=1).stderr
    assert said.count("\n") == 1, said
    return said


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"discard": "old"}, "is set to drop old mail"),
        ({"max_age": 3600}, "is set to drop old mail"),
        ({"max_msgs_per_subject": 10}, "is set to drop old mail"),
        ({"retention": "interest"}, "drops a sleeping machine's mail"),
        ({"retention": "limits"}, "delivers old mail again"),
        ({"subjects": ["other"]}, "must take the subjects"),
        ({"no_ack": True}, "no_ack"),
        ({"max_msg_size": 100}, "max_msg_size"),
        ({"name": "ANOTHER"}, "subjects overlap"),
    ],
)
def test_a_stream_that_will_not_do_is_refused(server, laptop, keys, cause):
    make_stream(server, **keys)
    assert cause in refusal(laptop, server.url)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (account(jetstream="max_streams: 1"), "maximum number of streams"),
        (account(jetstream="max_bytes_required: true, max_file: 10K"), "cannot keep"),
        (account("max_subs: 1"), "maximum subscriptions"),
        (account(permissions='publish: {deny: "$KV.>"}'), "permissions violation"),
        (account(permissions='subscribe: {deny: "_INBOX.>"}'), "permissions violation"),
        ("jetstream {}\nmax_payload: 500", "max_payload"),
        ("jetstream {}\nmax_control_line: 64", "maximum control line"),
    ],
    ids=lambda each: each[:24] if "{" not in each else "",
)
def test_a_server_that_will_not_do_is_refused(box, laptop, config, cause):
    assert cause in refusal(laptop, configured(box, config).url).lower()


@pytest.mark.parametrize("limit", ["connections", "consumers"])
def test_one_machine_too_many_is_refused(box, laptop, hub, limit):
    server = configured(
        box, f"jetstream {{}}\nmax_connections: {1 if limit == 'connections' else 9}"
    )
    if limit == "consumers":
        make_stream(server, max_consumers=1)
    hub.bridge(server.url, "worker@shop")
    assert f"maximum {limit}" in refusal(laptop, server.url).lower()


def test_limits_that_are_set_while_it_runs_are_named(pair, server, laptop, hub):
    def change(name, **keys):
        async def work(js):
            await js.update_stream((await js.stream_info(name)).config, **keys)

        on_server(server, work)

    change("KV_inboxd-hosts", max_msg_size=50)
    hub.process.stop()
    hub.process = hub.bridge(server.url, "worker@demo")
    named(hub, "does not take this machine's announcement")
    change("INBOXD", max_msg_size=20_000)
    post(laptop, long := "x" * 50_000)
    assert texts(arrived(hub, 1)) == [long]
    hub.process.stop()
    change("INBOXD", max_age=3600)
    post(laptop)
    named(laptop, "is set to drop old mail")


@pytest.mark.parametrize("own", ["", "jetstream {domain: leaf}"], ids=["bare", "with JetStream"])
def test_mail_crosses_a_leaf_node_with_a_domain(box, laptop, hub, own):
    (port,) = free_ports(1)
    server = configured(box, f"jetstream {{domain: hub}}\nleafnodes {{listen: 127.0.0.1:{port}}}")
    leaf = configured(box, f'{own}\nleafnodes {{remotes: [{{url: "nats://127.0.0.1:{port}"}}]}}')
    wait_for(lambda: "Leafnode connection created" in server.process.stderr.read_text())
    assert "no JetStream of the domain typo" in refusal(laptop, leaf.url, "--domain", "typo")
    assert own or "--domain" in refusal(laptop, leaf.url)
    laptop.bridge(leaf.url, "lead@demo", "--domain", "hub")
    hub.bridge(server.url, "worker@demo")
    wait_for(lambda: remote(laptop) and remote(hub))
    post(laptop)
    post(hub, "back", "lead@demo", "worker")
    assert texts(arrived(hub, 1) + arrived(laptop, 1, "lead")) == ["hello", "back"]


@pytest.fixture
def certificates(box):
    """A server's certificate, from an authority that has no key usage."""
    need("openssl")
    (box.home / "extensions").write_text("subjectAltName=IP:127.0.0.1")
    key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    subprocess.run(
        f"openssl req -x509 {key} -keyout ca-key -out ca -subj /CN=authority"
        f" && openssl req {key} -keyout key -subj /CN=server"
        " | openssl x509 -req -CA ca -CAkey ca-key -set_serial 1 -extfile extensions -out cert",
        shell=True, check=True, capture_output=True,
    )  # fmt: skip
    return 'cert_file: "cert", key_file: "key"'


@pytest.mark.parametrize("its_patience", [2, 20])
def test_a_server_that_shakes_hands_first_needs_no_flag(box, laptop, certificates, its_patience):
    need_version(2, 10)
    tls = f"{certificates}, handshake_first: true, timeout: {its_patience}"
    server = configured(box, f"jetstream {{}}\ntls {{{tls}}}")
    assert "cannot be reached safely" in refusal(laptop, server.url)
    bridge = laptop.bridge(server.url, "a@b", "--tls-ca", box.home / "ca")
    assert bridge.logs("fault") == []
    server.process.kill()
    server.start()
    bridge.logged("bridge_ready", 2)


def test_a_server_that_wants_our_certificate_says_so(box, laptop, certificates):
    server = configured(box, f'jetstream {{}}\ntls {{{certificates}, ca_file: "ca", verify: true}}')
    assert "certificate" in refusal(laptop, server.url, "--tls-ca", box.home / "ca")


def test_tls_works_under_python_3_13s_rules_and_with_no_authorities_of_pythons_own(
    box, certificates, monkeypatch
):
    from inboxd.bridge import link
    from inboxd.bridge.config import BridgeConfig

    def strict(usual=ssl.create_default_context, **keys):
        (context := usual(**keys)).verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    def context_for(**keys):
        return link._tls_context(BridgeConfig((), ("tls://127.0.0.1:1",), **keys))

    monkeypatch.setattr(ssl, "create_default_context", strict)
    assert not context_for(tls_ca="ca").verify_flags & ssl.VERIFY_X509_STRICT
    monkeypatch.setenv("SSL_CERT_FILE", "missing")
    monkeypatch.setenv("SSL_CERT_DIR", "missing")
    monkeypatch.setattr(link, "_SYSTEM_AUTHORITIES", "ca")
    assert [each["subject"] for each in context_for().get_ca_certs()] == [
        ((("commonName", "authority"),),)
    ]


@pytest.mark.parametrize(("slow", "rate", "size"), [("hub", 1e6, 2e6), ("laptop", 3e5, 4e5)])
def test_a_long_message_crosses_a_slow_link(pair, server, laptop, hub, slow, rate, size):
    machine, address = (hub, "worker@demo") if slow == "hub" else (laptop, "lead@demo")
    machine.process.stop()
    laptop.put([entry(long := "x" * int(size)), entry("after")])
    wait_for(lambda: machine is laptop or all(laptop.flags()))
    bridge = machine.bridge(server.throttled(int(rate)), address)
    wait_for(lambda: len(hub.entries()) == 2, 100, 0.3)
    assert (texts(hub.entries()), bridge.logs("fault")) == ([long, "after"], [])
