"""The start of the `inboxd` command and of `python -m inboxd`."""

import gc


def main() -> None:
    # Imports are most of a short command's time, and make no garbage worth looking for.
    # cli/main.py turns the collector on again once the verb is loaded.
    gc.disable()
    from inboxd.cli import main as cli

    cli.main()


if __name__ == "__main__":
    main()
