"""scripts/check-agents [AGENT...] [--only WORDS]: run the trials, and print a Markdown table."""

import argparse
import sys
import traceback
from collections.abc import Callable
from typing import TypeVar

from lab.agents import astray, in_projects, no_terminal, recording, steered, stories
from lab.agents.releases import ADAPTERS, COPILOT, RELEASES, Release, install
from lab.agents.rig import Rig, comes_true, enter_namespaces
from lab.agents.trials import TRIALS

R = TypeVar("R", bound=Rig)
FAILED = "FAILED"
WAYS = ("launch", "init", "watch")


def attempt(title: str, run: Callable[[R], str | None], rig: R) -> str:
    try:
        result = run(rig) or "ok"
    except Exception as error:
        print(traceback.format_exc(limit=-3), rig.screen(), sep="\n", file=sys.stderr)
        print(rig.run("inboxd", "doctor").stdout, file=sys.stderr)
        result = f"{FAILED}: {str(error).splitlines()[0][:40] if str(error) else repr(error)}"
    print(f"{rig.release.label}: {title}: {result}", file=sys.stderr)
    return result


def column(release: Release, titles: list[str]) -> list[str]:
    cells = []
    for group in (TRIALS, steered.TRIALS):  # the trials of a group share one launch
        if shared := [title for title in titles if title in group]:
            with Rig(release) as rig:
                rig.open(*rig.launch_line(), must_join=False)
                comes_true(rig.members, 30)
                cells += [attempt(title, group[title], rig) for title in shared]
    for title in titles[len(cells) :]:
        with Rig(release) as rig:
            cells.append(attempt(title, astray.LAUNCHES[title], rig))
    return cells


def main() -> int:
    known = RELEASES | {COPILOT.name: COPILOT}
    parser = argparse.ArgumentParser("check-agents")
    parser.add_argument("agents", nargs="*", metavar="AGENT", help=", ".join(known))
    parser.add_argument("--only", action="append", help="Only trials with this in their title.")
    parser.add_argument("--record", action="store_true", help="Renew tests/recorded/hooks instead.")
    parser.add_argument("--under", choices=WAYS, action="append", help="Default: all.")
    given = parser.parse_args()
    if unknown := set(given.agents) - set(known):
        parser.error(f"no agent is called {unknown.pop()!r}")
    chosen = [known[name] for name in given.agents or known]
    releases = [each for each in chosen if each.name in RELEASES]
    for release in (*chosen, *(ADAPTERS[each.name] for each in chosen if each.name in ADAPTERS)):
        install(release)
    enter_namespaces()
    if given.record:
        for release in releases:
            recording.record(release)
        return 0

    lines = []
    for way in given.under or WAYS:
        Rig.is_in_a_project = way == "init"
        only = given.only or [""]
        rows = report_on_services(chosen, only) if way == "watch" else report(releases, only)
        lines += (f"Under `{way}`:", "", *rows, "")
    print("\n".join(lines))
    return any(FAILED in line for line in lines)


def table(releases: list[Release], titles: list[str], columns: list[list[str]]) -> list[str]:
    rows = [
        ["", *(f"{each.name} {each.version}" for each in releases)],
        ["---"] * (len(releases) + 1),
    ]
    rows += map(list, zip(titles, *columns, strict=True))
    return [f"| {' | '.join(row)} |" for row in rows]


def report_on_services(releases: list[Release], only: list[str]) -> list[str]:
    first, *rest = trials = no_terminal.TRIALS  # the first starts the service
    titles = [first, *(title for title in rest if any(words in title for words in only))]
    columns = []
    for release in releases:
        with no_terminal.Service(release) as rig:
            columns.append([attempt(title, trials[title], rig) for title in titles])
    lines, title = table(releases, titles, columns), "The manual's config"
    if any(words in title for words in only) and set(ADAPTERS) <= {each.name for each in releases}:
        with no_terminal.Service(RELEASES["claude"]) as rig:
            lines += "", f"- {title}: {attempt(title, no_terminal.recipe, rig)}"
    return lines


def report(releases: list[Release], only: list[str]) -> list[str]:
    def is_wanted(title: str) -> bool:
        return any(words in title for words in only)

    titles = list(filter(is_wanted, TRIALS | steered.TRIALS | astray.LAUNCHES))
    columns = [column(release, titles) for release in releases if titles]
    lines = [*table(releases, titles, columns), ""]
    told = in_projects.STORIES if Rig.is_in_a_project else stories.STORIES
    for title, (needed, story) in told.items():
        if is_wanted(title) and set(needed) <= {each.label for each in releases}:
            with Rig(RELEASES[needed[0]]) as rig:
                lines.append(f"- {title}: {attempt(title, story, rig)}")
    return lines


sys.exit(main())
