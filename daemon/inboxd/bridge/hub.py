"""The hub: the installed `nats-server`, with TLS and a token of our making; and its invitation.

An invitation carries the hub's own certificate, so a bridge trusts that and no authority.
"""

import base64
import datetime
import json
import os
import secrets
import shutil
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

import anyio
from anyio.streams.buffered import BufferedByteReceiveStream

from inboxd.journal.locks import as_the_only, exclusively
from inboxd.mailbox.settings import Settings, configured
from inboxd.runtime import disk, log, network
from inboxd.runtime.threads import in_thread
from inboxd.values import options
from inboxd.values.errors import FileError, RefusedError, UsageError, missing_extra
from inboxd.values.jsontext import decode_as
from inboxd.values.text import one_line

_EVERYWHERE = "0.0.0.0"
_PREFIX = "inboxd-hub:"
HUB_PARSERS = {"listen": partial(options.listening_address, usual_host=_EVERYWHERE)}


@dataclass(frozen=True)
class Invitation:
    host: str
    port: int
    token: str = field(repr=False)
    certificate: str = field(repr=False)

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def url(self) -> str:
        return f"tls://{self.token}@{self.address}"

    @property
    def line(self) -> str:
        return _PREFIX + base64.urlsafe_b64encode(json.dumps(vars(self)).encode()).decode()

    @classmethod
    def parse(cls, text: str) -> "Invitation":
        """A terminal or a chat may have broken the line. No error quotes it, as it is a secret."""
        import ssl

        _, is_one, packed = "".join(text.split()).partition(_PREFIX)
        try:
            found = decode_as(cls, base64.urlsafe_b64decode(packed))
            ssl.create_default_context(cadata=found.certificate or "none")
        except (ValueError, TypeError, OSError):
            fault = "the invitation is cut short or changed" if is_one else "that is no invitation"
            raise UsageError(f"{fault}: give the whole line of `inboxd hub --invite`") from None
        return found

    def save_in(self, state_dir: str) -> None:
        disk.save_private(f"{state_dir}/invitation", self.line.encode())


def invitation_in(settings: Settings) -> Invitation | None:
    """To the hub that the config runs, or else to the one that was last joined or started here."""
    if hub := configured_hub(settings):
        return hub.invitation(is_for_this_machine=True)
    path = Path(settings.state_dir, "invitation")
    try:
        with disk.naming(str(path), "read"):
            return Invitation.parse(path.read_text()) if path.exists() else None
    except (UsageError, UnicodeError):
        raise FileError(f"{path} is damaged; join the hub again") from None


def configured_hub(settings: Settings) -> "Hub | None":
    def parse(table: Mapping[str, Any]) -> Hub:
        if not (listen := options.parse_options(table, HUB_PARSERS).get("listen")):
            raise UsageError("listen: give the port, such as 4222")
        host, port = listen
        return Hub(host, port, settings.state_dir).checked()

    return configured(settings, "hub", parse)


def _program() -> str:
    """Debian puts it in /usr/sbin, which is not on a user's PATH."""
    if found := shutil.which("nats-server", path=f"{os.environ.get('PATH', '')}:/usr/sbin"):
        return found
    line = "brew install" if sys.platform == "darwin" else "sudo apt install"
    raise RefusedError(
        f"the hub needs nats-server: `{line} nats-server`, or `conda install -c conda-forge"
        " nats-server`. If that starts a service of its own on port 4222, give the hub another"
    )


def _new_key_and_certificate() -> tuple[bytes, bytes]:
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization as form
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=inboxd")
    # The dates are wide, so that neither a wrong clock nor the years shut a machine out.
    dates = datetime.datetime(2000, 1, 1), datetime.datetime(2200, 1, 1)
    draft = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), *dates
    )
    private = key.private_bytes(form.Encoding.PEM, form.PrivateFormat.PKCS8, form.NoEncryption())
    return private, draft.sign(key, hashes.SHA256()).public_bytes(form.Encoding.PEM)


@dataclass(frozen=True)
class Hub:
    kind: ClassVar = "hub"
    host: str
    port: int
    state_dir: str

    def __str__(self) -> str:
        return f"the hub on {self.host}:{self.port}"

    @classmethod
    def last_run_in(cls, state_dir: str) -> "Hub | None":
        with suppress(OSError, ValueError, LookupError):
            keys = json.loads(Path(state_dir, "hub/server.conf").read_bytes())
            return cls(keys["host"], keys["port"], state_dir)
        return None

    def checked(self) -> "Hub":
        if not find_spec("cryptography"):
            raise missing_extra("the hub", "nats")
        _program()
        return self

    @property
    def _folder(self) -> Path:
        return Path(self.state_dir, "hub")

    def invitation(self, *, is_for_this_machine: bool = False) -> Invitation:
        """The first call makes the secrets. The token is written last, so a kill repeats that."""
        folder, host = self._folder, self.host
        if host in (_EVERYWHERE, "::"):
            host = "127.0.0.1" if is_for_this_machine else network.own_address()
        with disk.naming(str(folder), "use"):
            disk.make_private(str(folder))
            with exclusively(f"{folder}/secrets.lock"):
                if not (folder / "token").exists():
                    made = *_new_key_and_certificate(), secrets.token_hex(24).encode()
                    for name, raw in zip(("key.pem", "cert.pem", "token"), made, strict=True):
                        disk.save(f"{folder}/{name}", raw)
            token, certificate = ((folder / each).read_text() for each in ("token", "cert.pem"))
        return Invitation(host, self.port, token.strip(), certificate)

    def _prepare(self) -> Invitation:
        """The token goes in a file, since anybody can see a command's arguments."""
        own = self.invitation(is_for_this_machine=True)
        keys = {
            "host": self.host, "port": self.port, "pid_file": "server.pid",
            "jetstream": {"store_dir": "."}, "authorization": {"token": own.token},
            "tls": {"cert_file": "cert.pem", "key_file": "key.pem", "timeout": 10},
        }  # fmt: skip
        disk.save(f"{self._folder}/server.conf", json.dumps(keys, indent=2).encode())
        self._end_the_orphan()
        return own

    def _end_the_orphan(self) -> None:
        """The server of a hub that was killed runs on, and holds the port."""
        import psutil

        with suppress(OSError, ValueError, psutil.Error):
            server = psutil.Process(int((self._folder / "server.pid").read_text()))
            if server.cmdline()[1:] == ["--config", f"{self._folder}/server.conf"]:
                server.terminate()
                server.wait(10)

    async def run(self) -> None:
        """Until it is cancelled. Raises RefusedError if the server ends."""
        with as_the_only(self.state_dir, self.kind):
            own = await in_thread(self._prepare)
            with disk.naming(program := _program(), "run"):
                server = await anyio.open_process(
                    [program, "--config", f"{self._folder}/server.conf"], cwd=self._folder,
                    stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, start_new_session=True,
                )  # fmt: skip
            try:
                assert server.stderr
                said = await self._follow_log(BufferedByteReceiveStream(server.stderr), own)
            finally:
                with anyio.move_on_after(10, shield=True), suppress(ProcessLookupError):
                    server.terminate()
                    await server.aclose()
        raise RefusedError(f"nats-server has ended: {said.replace(own.token, 'TOKEN')}")

    async def _follow_log(self, lines: BufferedByteReceiveStream, own: Invitation) -> str:
        """Returns the server's last complaint, when it has ended."""
        said = "it gave no reason"
        with suppress(anyio.IncompleteRead):
            while True:
                line = (await lines.receive_until(b"\n", 1 << 20)).decode(errors="replace")
                if "Server is ready" in line:
                    await in_thread(partial(own.save_in, self.state_dir))
                    log.info("hub_ready", address=f"{self.host}:{self.port}")
                elif "[FTL]" in line or not line.startswith("["):
                    said = one_line(line.rpartition("[FTL]")[2], 300)
        return said
