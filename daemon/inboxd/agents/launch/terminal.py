"""Running the agent as if the shell had started it, with the launcher out of the way."""

import os
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import anyio

from inboxd import InboxdError
from inboxd.agents.launch.client import Plan
from inboxd.values.text import one_line

_PASSED_ON = (signal.SIGTERM, signal.SIGHUP)
_FROM_THE_TERMINAL = (signal.SIGINT, signal.SIGQUIT)  # the agent gets these as we do
_TO_START = 30.0
# Ends the server once nobody holds the pipe, however the launcher and the agent have ended.
_WHILE_THE_PIPE_IS_HELD = 'exec 3<&0; (read -r _ <&3; kill -TERM -$$) & exec "$@" </dev/null 3<&-'


@contextmanager
def server_of(plan: Plan, env: Mapping[str, str], log: Path) -> Iterator[tuple[int, ...]]:
    """Yields descriptors for the agent to hold, so that it keeps its server if we are killed."""
    if not plan.server:
        yield ()
        return
    with ExitStack() as stack:
        output = stack.enter_context(log.open("wb"))
        server = subprocess.Popen(
            ["/bin/sh", "-c", _WHILE_THE_PIPE_IS_HELD, "sh", *plan.server],
            env=env, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True,
        )  # fmt: skip
        assert server.stdin
        stack.callback(os.killpg, server.pid, signal.SIGTERM)
        deadline = time.monotonic() + _TO_START
        while not plan.is_up():
            if server.poll() is not None or time.monotonic() > deadline:
                said = one_line(log.read_text(errors="replace"), 500)
                raise InboxdError(f"{plan.server[0]} did not start its server: {said}")
            time.sleep(0.02)
        yield (server.stdin.fileno(),)


async def run_in_terminal(plan: Plan, env: Mapping[str, str], held: tuple[int, ...]) -> int:
    """The agent's exit status, as a shell would give it."""
    # One that is ignored, as under nohup, stays so for the agent.
    caught = (
        s for s in (*_PASSED_ON, *_FROM_THE_TERMINAL) if signal.getsignal(s) != signal.SIG_IGN
    )
    with anyio.open_signal_receiver(signal.SIGCHLD, *caught) as signals:
        try:
            agent = subprocess.Popen(plan.argv, env=env, pass_fds=held)
        except OSError as error:
            raise InboxdError(f"cannot run {plan.argv[0]}: {error.strerror}") from None
        async for number in signals:
            if number in _PASSED_ON:
                os.kill(agent.pid, number)
            pid, status = os.waitpid(agent.pid, os.WNOHANG | os.WUNTRACED)
            if pid and not os.WIFSTOPPED(status):
                break
            if pid and os.WSTOPSIG(status) == signal.SIGSTOP and os.isatty(0):
                # On Ctrl-Z some stop only themselves, and the shell waits until we stop too.
                os.kill(os.getpid(), signal.SIGTSTP)
    for number in (signal.SIGINT, signal.SIGHUP):  # a second Ctrl-C must not cost the read flags
        signal.signal(number, signal.SIG_IGN)
    agent.returncode = code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code
