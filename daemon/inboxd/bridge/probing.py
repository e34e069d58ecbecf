"""Calls to a NATS server as a stranger, which learn what nats-py does not tell. Each one blocks."""

import socket
import ssl
from contextlib import ExitStack
from urllib.parse import urlsplit

from inboxd.values.text import one_line

_PATIENCE = 5.0
_LONGEST_LINE = 1 << 16
_HELLO = b'CONNECT {"verbose":false,"name":"inboxd checks for a login"}\r\nPING\r\n'


def _call(url: str, patience: float) -> socket.socket:
    parts = urlsplit(url)
    return socket.create_connection((parts.hostname or "", parts.port or 0), patience)


def _next_line(line: socket.socket) -> bytes:
    with line.makefile("rb", buffering=0) as said:
        if text := said.readline(_LONGEST_LINE):
            return bytes(text)
    raise ConnectionResetError("it hung up")


def missing_protection(url: str, shakes_hands_first: bool, patience: float) -> str | None:
    """What the server lacks, of TLS and a login. Raises OSError if it gives no answer.

    The greeting does not settle the login: a server with `no_auth_user` asks for one, and still
    lets a stranger in.
    """
    # We send no secret here, and the real connection checks the certificate.
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    with ExitStack() as stack:
        line = stack.enter_context(_call(url, patience))
        if not shakes_hands_first:
            greeting = _next_line(line)
            if b'"tls_required":true' not in greeting and b'"tls_available":true' not in greeting:
                return "has no TLS"
            if b'"tls_verify":true' in greeting and b'"tls_required":true' in greeting:
                return None
        try:
            # A server that only offers TLS takes plain calls too, and asks them for no certificate.
            if shakes_hands_first or b'"tls_required":true' in greeting:
                name = urlsplit(url).hostname
                line = stack.enter_context(tls.wrap_socket(line, server_hostname=name))
            if shakes_hands_first:
                _next_line(line)
            line.sendall(_HELLO)
            while not (answer := _next_line(line)).startswith((b"PONG", b"-ERR")):
                pass
        except ssl.SSLError as error:
            if _wants_a_certificate(error):
                return None
            raise
    if answer.startswith(b"PONG"):
        return "lets anybody in with no login"
    if b"auth" not in answer.lower():
        raise ConnectionError(_words_of(answer))
    return None


def _wants_a_certificate(error: ssl.SSLError) -> bool:
    """The alerts are CERTIFICATE_REQUIRED, BAD_CERTIFICATE and UNKNOWN_CA."""
    return "ALERT" in (reason := error.reason or "") and "CA" in reason


def _words_of(said: bytes) -> str:
    return one_line(said.partition(b"-ERR")[2].decode(errors="replace").strip("' \r\n"), 200)


def last_words(url: str, tls: ssl.SSLContext | None, shakes_hands_first: bool) -> str | None:
    """Why a server hangs up at once. nats-py writes before it reads, and so loses the reason."""
    try:
        with ExitStack() as stack:
            line = stack.enter_context(_call(url, _PATIENCE))
            said = b"" if shakes_hands_first else line.recv(_LONGEST_LINE)
            if b"-ERR" not in said and (shakes_hands_first or b'"tls_required":true' in said):
                context, name = tls or ssl.create_default_context(), urlsplit(url).hostname
                line = stack.enter_context(context.wrap_socket(line, server_hostname=name))
            line.settimeout(0.5)
            while b"-ERR" not in said and len(said) < _LONGEST_LINE:
                if not (more := line.recv(_LONGEST_LINE)):
                    break
                said += more
    except ssl.SSLError as error:
        if _wants_a_certificate(error):
            return "it wants a client certificate that it trusts; see --tls-cert"
    except OSError:
        pass
    else:
        # Having given no login ourselves, we learn nothing from a complaint about that.
        return words if "exceeded" in (words := _words_of(said)) else None
    return None
