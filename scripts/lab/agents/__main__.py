"""scripts/check-agents [AGENT...] [--only WORDS]: run the trials, and print a Markdown table.

The trials are dealt out into jobs. Each job is a process with namespaces of its own, so jobs that
run side by side share no port, folder or process.
"""

import argparse
import json
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from inboxd.agents.clients import CLIENTS
from lab.agents import astray, in_projects, no_terminal, recording, steered, stories, unhurried
from lab.agents.releases import ADAPTERS, RELEASES, Release, install, leaves
from lab.agents.rig import Rig, comes_true, enter_namespaces
from lab.agents.trials import TRIALS, Trial

R = TypeVar("R", bound=Rig)
FAILED = "FAILED"
WAYS = ("launch", "init", "watch")
SHARED = (
    TRIALS,
    steered.TRIALS,
    unhurried.TRIALS,
)  # the trials of such a group share one run of the agent
RECIPE = "The manual's config"


class Job(NamedTuple):
    way: str
    agent: str
    titles: Sequence[str]
    is_a_story: bool = False  # its result is a line under the table, and not a cell


def stories_under(way: str) -> dict[str, tuple[tuple[str, ...], Trial]]:
    return in_projects.STORIES if way == "init" else stories.STORIES


def jobs_for(way: str, agents: Sequence[str], is_wanted: Callable[[str], bool]) -> Iterator[Job]:
    if way == "launch":
        agents = [each for each in agents if CLIENTS[RELEASES[each].name].can_be_launched]
    if way == "watch":
        agents = [each for each in agents if CLIENTS[RELEASES[each].name].acp]
        first, *rest = no_terminal.TRIALS  # the first starts the service
        yield from (Job(way, agent, [first, *filter(is_wanted, rest)]) for agent in agents)
        if is_wanted(RECIPE) and set(ADAPTERS) <= set(agents):
            yield Job(way, "claude", [RECIPE], is_a_story=True)
        return
    for group in (*SHARED, *([title] for title in astray.LAUNCHES)):
        if titles := list(filter(is_wanted, group)):
            yield from (Job(way, agent, titles) for agent in agents)
    for title, (needed, _) in stories_under(way).items():
        if is_wanted(title) and set(needed) <= set(agents):
            yield Job(way, needed[0], [title], is_a_story=True)


def attempt(title: str, run: Callable[[R], str | None], rig: R) -> str:
    began = time.monotonic()
    try:
        result = run(rig) or "ok"
    except Exception as error:
        doctor = rig.run("inboxd", "doctor").stdout
        sys.stderr.write("\n".join([traceback.format_exc(limit=-3), rig.screen(), doctor]))
        result = f"{FAILED}: {str(error).splitlines()[0][:40] if str(error) else repr(error)}"
    sys.stderr.write(f"{rig.release.label}: {title}: {result} ({time.monotonic() - began:.0f} s)\n")
    return result


def results_of(job: Job) -> list[str]:
    enter_namespaces()
    Rig.is_in_a_project = job.way == "init"
    release, first = RELEASES[job.agent], job.titles[0]
    if job.way == "watch":
        served = no_terminal.TRIALS | {RECIPE: no_terminal.recipe}
        with no_terminal.Service(release) as service:
            return [attempt(title, served[title], service) for title in job.titles]
    with Rig(release) as rig:
        if job.is_a_story:
            return [attempt(first, stories_under(job.way)[first][1], rig)]
        if first in astray.LAUNCHES:
            return [attempt(first, astray.LAUNCHES[first], rig)]
        rig.open(*rig.launch_line(), must_join=False)
        comes_true(rig.members, 120)
        (group,) = (each for each in SHARED if first in each)
        return [attempt(title, group[title], rig) for title in job.titles]


def in_a_process(job: Job) -> list[str]:
    line = [sys.executable, "-m", "lab.agents", "--job", json.dumps(job)]
    ran = subprocess.run(line, stdout=subprocess.PIPE, text=True)
    if ran.returncode:
        return [f"{FAILED}: it did not start"] * len(job.titles)
    return list(json.loads(ran.stdout.splitlines()[-1]))


def report(done: Sequence[tuple[Job, list[str]]]) -> Iterator[str]:
    cells: dict[str, list[str]] = {}
    for job, results in done:
        for title, result in zip(job.titles, results, strict=True):
            if not job.is_a_story:
                cells.setdefault(title, []).append(result)
    if columns := dict.fromkeys(RELEASES[job.agent] for job, _ in done if not job.is_a_story):
        head = ["", *(f"{each.name} {each.version}" for each in columns)]
        rows = head, ["---"] * len(head), *([title, *row] for title, row in cells.items())
        yield from (*(f"| {' | '.join(row)} |" for row in rows), "")
    yield from (f"- {job.titles[0]}: {results[0]}" for job, results in done if job.is_a_story)


def changed_settings(releases: Sequence[Release]) -> Iterator[str]:
    yield from ("| agent | setting | in | why |", "| --- | --- | --- | --- |")
    for release in releases:
        for each in release.settings("URL", "PROJECT"):
            names = ", ".join(f"`{'.'.join(names)}`" for names, _ in leaves(each.keys))
            place = f"`~/{each.file}`" if each.file else "the environment"
            yield f"| {release.label} | {names} | {place} | {each.reason} |"


def main() -> int:
    parser = argparse.ArgumentParser("check-agents")
    parser.add_argument("agents", nargs="*", metavar="AGENT", help=", ".join(RELEASES))
    parser.add_argument("--only", action="append", help="Only trials with this in their title.")
    parser.add_argument("--under", choices=WAYS, action="append", help="Default: all.")
    parser.add_argument("--jobs", type=int, default=1, help="How many agents run side by side.")
    parser.add_argument("--record", action="store_true", help="Renew tests/recorded/hooks instead.")
    parser.add_argument(
        "--settings", action="store_true", help="List the changed settings instead."
    )
    parser.add_argument("--job", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.job:
        print(json.dumps(results_of(Job(*json.loads(given.job)))))
        return 0
    if unknown := set(given.agents) - set(RELEASES):
        parser.error(f"no agent is called {unknown.pop()!r}")
    agents, ways = list(dict.fromkeys(given.agents or RELEASES)), given.under or WAYS
    if given.settings:
        print("\n".join(changed_settings([RELEASES[name] for name in agents])))
        return 0
    for name in agents:
        install(RELEASES[name])
        if name in ADAPTERS and "watch" in ways:
            install(ADAPTERS[name])
    if given.record:
        enter_namespaces()
        for name in agents:
            recording.record(RELEASES[name])
        return 0

    def is_wanted(title: str) -> bool:
        return any(words in title for words in given.only or [""])

    if not (jobs := [job for way in ways for job in jobs_for(way, agents, is_wanted)]):
        parser.error("no trial has those words in its title")
    with ThreadPoolExecutor(given.jobs) as pool:
        done = list(zip(jobs, pool.map(in_a_process, jobs), strict=True))
    for way in ways:
        print(f"Under `{way}`:", "", *report([e for e in done if e[0].way == way]), "", sep="\n")
    return any(FAILED in result for _, results in done for result in results)


sys.exit(main())
