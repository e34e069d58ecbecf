"""`inboxd doctor`."""

from dataclasses import asdict

import click

import inboxd
from inboxd.cli import display, output
from inboxd.cli.display import indented
from inboxd.cli.shared import json_option, where_options
from inboxd.mailbox.settings import Where
from inboxd.ui.words import line


@click.command()
@click.option("--fix", is_flag=True, help="Clear leftover locks and salvage damaged inboxes.")
@json_option
@where_options
def doctor(fix: bool, as_json: bool, where: Where) -> int:
    """Look for what keeps mail from arriving.

    Exits 1 if anything is left to mend.

    \b
    Example:
      inboxd doctor --fix
    """
    findings = inboxd.doctor(fix=fix, **where)
    for finding in findings:
        if as_json:
            output.say_json(asdict(finding))
        else:
            kind = finding.kind.replace("_", " "), "green" if finding.fixed else "bold red"
            display.show(
                line(kind, ": ", finding.file),
                indented(line(finding.problem)),
                indented(
                    line(("Fixed: " if finding.fixed else "Remedy: ", "bold"), finding.remedy)
                ),
            )
    if not findings and not as_json:
        output.say("No problems found.")
    return int(any(not finding.fixed for finding in findings))
