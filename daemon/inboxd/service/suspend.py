"""Ctrl-Z, put off until the process holds no lock that others would have to wait for."""

import signal
import threading

from inboxd.values import critical


def defer_ctrl_z() -> None:
    """For the main thread of a process of our own. A second Ctrl-Z does not wait."""
    if signal.getsignal(signal.SIGTSTP) != signal.SIG_IGN:
        _arm()
        signal.signal(signal.SIGCONT, _arm)


def _arm(*_: object) -> None:
    signal.signal(signal.SIGTSTP, _on_ctrl_z)


def _on_ctrl_z(*_: object) -> None:
    signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    # Another thread does the waiting, since this one may be the one that holds the lock.
    threading.Thread(target=_stop_when_safe, name="inboxd suspend", daemon=True).start()


def _stop_when_safe() -> None:
    critical.pause()
    try:
        signal.raise_signal(signal.SIGTSTP)  # returns once the process is continued
    finally:
        critical.resume()
