"""The start of the `inboxd` command and of `python -m inboxd`."""

import gc
import sys


def main() -> None:
    # Imports are most of a short command's time, and make no garbage worth looking for.
    # cli/main.py turns the collector on again once the verb is loaded.
    gc.disable()
    from inboxd.cli import logs_on_demand, output, plain_send
    from inboxd.service.suspend import defer_ctrl_z

    defer_ctrl_z()
    logs_on_demand.install()
    if arguments := plain_send.parse(sys.argv[1:]):
        sys.exit(output.exit_code_of(lambda: plain_send.send(**arguments)))
    from inboxd.cli import main as cli

    cli.main()


if __name__ == "__main__":
    main()
