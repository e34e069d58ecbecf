"""What an agent runs as its hook: `python -I -S hook.py SOCKET [monitor]`.

It passes its input to the launcher and prints the answer. It runs at every tool call, so it imports
nothing slow. Whatever goes wrong, it prints nothing and exits 0, so the agent's turn goes on.

../calls.py is the other end, and describes what is sent.

Do not move this file. A running agent has its path, so after an upgrade its mail would stop, and an
agent that release 0.2 launched would refuse every prompt.
"""

import _socket
import os
import sys
import time

_MONITOR = b'{"hook_event_name": "Monitor"}'
_PATIENCE = 5.0  # so that a stopped or stuck launcher does not hold up the agent


def _write(data: bytes) -> None:
    while data:
        data = data[os.write(1, data) :]


def _relay(path: str, payload: bytes) -> None:
    fields = [b"%d" % os.getppid(), *(b"%b=%b" % pair for pair in os.environb.items())]
    launcher, pending = _socket.socket(_socket.AF_UNIX), b""
    launcher.settimeout(_PATIENCE)
    launcher.connect(path)
    launcher.sendall(b"\0".join([*fields, b"", payload, b""]))
    while chunk := launcher.recv(65536):
        *answers, pending = (pending + chunk).split(b"\0")
        for answer in answers:
            if answer:
                _write(answer + b"\n")
                launcher.sendall(b"!")
            else:
                launcher.settimeout(None)


def main() -> None:
    agent, is_monitor = os.getppid(), sys.argv[2:] == ["monitor"]
    try:
        _relay(sys.argv[1], _MONITOR if is_monitor else sys.stdin.buffer.read())
    finally:
        try:
            while is_monitor and os.getppid() == agent:  # a monitor's exit wakes the model
                time.sleep(2)
        finally:
            os._exit(0)


if __name__ == "__main__":
    main()
