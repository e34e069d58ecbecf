"""The bridge's way into a real nats-server: passwords, TLS, NKeys and accounts."""

import base64
import json
import os
import subprocess

import nkeys
import pytest

import inboxd
from lab.machines import Machine, Server
from lab.sandbox import wait_for
from support import need, texts

pytestmark = pytest.mark.usefixtures("nats_server")


def test_a_password_may_hold_any_character(box, laptop):
    port = Server(box, None, "-js", "--user", "u", "--pass", "a/b,c@d").start().port
    assert laptop.bridge(f"nats://u:a%2Fb%2Cc%40d@127.0.0.1:{port}", "a@b").stop() == 0


@pytest.mark.parametrize(
    ("flags", "scheme", "cause"),
    [
        (["-js", "--user", "u", "--pass", "other"], "nats", "refused the login"),
        (["--user", "u", "--pass", "s3cret"], "nats", "has no JetStream"),
        (["-js", "--user", "u", "--pass", "s3cret"], "tls", "cannot be reached safely"),
    ],
)
def test_a_server_that_will_not_do_gets_one_line(box, flags, scheme, cause):
    url = f"{scheme}://u:s3cret@127.0.0.1:{Server(box, None, *flags).start().port}"
    said = box.run("bridge", "lead@demo", "--url", url, code=1).stderr
    assert (cause in said, said.count("\n"), "s3cret" in said) == (True, 1, False)
    box.config.write_text(f'[bridge]\nmembers = ["lead@demo"]\nurl = "{url}"')
    service = box.start("run", "--config", box.config)
    assert cause in service.logged("fault")["cause"]
    wait_for(lambda: cause in box.run("status").stderr)
    kept = b"".join(path.read_bytes() for path in box.state.rglob("*") if path.is_file())
    assert b"s3cret" not in kept + service.stderr.read_bytes()


def test_tls_with_a_client_certificate_and_an_nkey(box, laptop):
    need("openssl")
    subprocess.run(
        "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test"
        " -addext subjectAltName=IP:127.0.0.1",
        shell=True, check=True, capture_output=True,
    )  # fmt: skip
    seed = nkeys.encode_seed(bytes(range(32)), nkeys.PREFIX_BYTE_USER)
    (box.home / "seed").write_bytes(bytes(seed) + b"\n")
    box.config.write_text(
        'tls {cert_file: "cert", key_file: "key", ca_file: "cert", verify: true}\n'
        f"authorization {{users: [{{nkey: {nkeys.from_seed(seed).public_key.decode()}}}]}}\n"
    )
    url = f"tls://127.0.0.1:{Server(box, None, '-js', '-c', box.config).start().port}"
    assert "safely" in laptop.run("bridge", "a@b", "--url", url, code=1).stderr
    files = {"tls-ca": "cert", "tls-cert": "cert", "tls-key": "key", "nkey": "seed"}
    flags = [f"--{flag}={box.home / name}" for flag, name in files.items()]
    assert laptop.bridge(url, "a@b", *flags).stop() == 0
    said = laptop.run(
        "bridge", "a@b", "--url", url, *flags, f"--nkey={box.home}/key", code=1
    ).stderr
    assert "not valid" in said


def new_key(prefix):
    return nkeys.from_seed(nkeys.encode_seed(os.urandom(32), prefix))


def jwt(issuer, subject, **claims):
    def encoded(raw):
        return base64.urlsafe_b64encode(raw).rstrip(b"=")

    names = {"iss": issuer.public_key.decode(), "sub": subject.public_key.decode(), "iat": 1}
    parts = {"typ": "JWT", "alg": "ed25519-nkey"}, names | {"nats": claims | {"version": 2}}
    signed = b".".join(encoded(json.dumps(part).encode()) for part in parts)
    return (signed + b"." + encoded(issuer.sign(signed))).decode()


def test_mail_crosses_within_an_account_that_a_creds_file_logs_in_to(box, laptop):
    operator, user = new_key(nkeys.PREFIX_BYTE_OPERATOR), new_key(nkeys.PREFIX_BYTE_USER)
    system, ours = new_key(nkeys.PREFIX_BYTE_ACCOUNT), new_key(nkeys.PREFIX_BYTE_ACCOUNT)
    unlimited = dict.fromkeys(["subs", "data", "payload"], -1)
    limits = unlimited | dict.fromkeys(["conn", "imports", "exports"], -1) | {"wildcards": True}
    storage = dict.fromkeys(["mem_storage", "disk_storage", "streams", "consumer"], -1)
    accounts = {
        account.public_key.decode(): jwt(operator, account, type="account", limits=its)
        for account, its in ((system, limits), (ours, limits | storage))
    }
    box.config.write_text(
        f"operator: {jwt(operator, operator, type='operator')}\n"
        f"system_account: {system.public_key.decode()}\n"
        f"resolver: MEMORY\nresolver_preload: {json.dumps(accounts)}\n"
    )
    (creds := box.home / "user.creds").write_text(
        f"-----BEGIN NATS USER JWT-----\n{jwt(ours, user, type='user', **unlimited)}\n"
        "------END NATS USER JWT------\n\n"
        f"-----BEGIN USER NKEY SEED-----\n{user.seed.decode()}\n------END USER NKEY SEED------\n"
    )
    url, hub = Server(box, None, "-js", "-c", box.config).start().url, Machine(box, "hub")
    assert "refused the login" in laptop.run("bridge", "a@b", "--url", url, code=1).stderr
    laptop.bridge(url, "lead@demo", "--credentials", creds)
    hub.bridge(url, "worker@demo", "--credentials", creds)
    wait_for(laptop.inbox().exists)
    inboxd.send("worker@demo", "hello", sender="lead", **laptop.where)
    assert texts(wait_for(lambda: hub.inbox().exists() and hub.entries())) == ["hello"]
