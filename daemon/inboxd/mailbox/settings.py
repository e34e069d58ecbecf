"""Where the teams and the journal are, and the limits: arguments, environment, then config."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Annotated, Any, NamedTuple, TypedDict, TypeVar

from inboxd.mailbox.spelling import known_name, real_path
from inboxd.values import options
from inboxd.values.errors import ConfigError, InboxdError, UsageError
from inboxd.values.options import Option
from inboxd.values.times import parse_duration

T = TypeVar("T")
PathArg = str | os.PathLike[str]
CLAUDE_ROOT = "~/.claude/teams"
JOURNAL = "journal.sqlite3"


class Limits(NamedTuple):
    """The config's limits on what is read and written."""

    max_inbox_bytes: int = 128 << 20
    max_text_bytes: int = 8 << 20
    max_depth: int = 100


class Settings(NamedTuple):
    """What the arguments, the environment and the config come to."""

    roots: tuple[str, ...]
    state_dir: str
    config: str | None = None
    limits: Limits = Limits()
    sweep: float | None = None  # None leaves it to the detector
    poll: float | None = None
    history: float | None = None  # None leaves it as the journal has it
    grace: float = 30.0
    compact_after: int | None = None
    metrics: tuple[str, int] | None = None

    @property
    def where(self) -> "Where":
        """Keyword arguments that make any call use these settings, whatever the config becomes."""
        return Where(roots=self.roots, state_dir=self.state_dir, config=self)

    def text_file(self, message_id: str) -> str:
        """Where a program may put a message's text. The file goes after a week, or an erase."""
        return f"{self.state_dir}/texts/{message_id}.txt"

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside, calls default to these settings, and do not read the config again."""
        token = CURRENT.set(self)
        try:
            yield
        finally:
            CURRENT.reset(token)


def _config(value: object) -> str | Settings:
    return value if isinstance(value, Settings) else options.string(value)


class Where(TypedDict, total=False):
    """The keyword arguments that every call takes."""

    roots: Annotated[
        PathArg | Sequence[PathArg] | None,
        Option(
            options.strings, "PATH", "Folders of teams. Default: agent-cli's and Claude Code's."
        ),
    ]
    state_dir: Annotated[PathArg | None, Option(options.string, "PATH", "The journal's folder.")]
    config: Annotated[
        PathArg | Settings | None,
        Option(_config, "PATH", "The config file, or the Settings that it came to."),
    ]


# Inside a callback, calls default to the settings of the poller that runs it.
CURRENT: ContextVar[Settings | None] = ContextVar("inboxd_settings", default=None)
# Set by inboxd.testing, and then used in place of any others.
confined: Settings | None = None

_WHERE_PARSERS = options.parsers_of(Where)
TOP_LEVEL_KEYS: dict[str, options.Parser] = {
    "roots": options.strings,
    "sweep": options.positive_duration,
    "poll": options.positive_duration,
    "history": lambda value: 0.0 if str(value).lower() == "none" else parse_duration(value),
    "grace": parse_duration,
    "compact_after": options.whole_number(1),
    "metrics": options.listening_address,
    "max_inbox_bytes": options.size,
    "max_text_bytes": options.size,
    "max_depth": options.whole_number(2, 500),
    "hook": lambda value: value,  # handlers/hooks.py reads these
    **dict.fromkeys(("bridge", "hub", "phone"), lambda value: value),  # see `configured`
}


def absolute(path: PathArg, start: str = "") -> str:
    return os.path.abspath(os.path.join(start, os.path.expanduser(path)))


def find_config(config: PathArg | Settings | None) -> str | None:
    """The config that was asked for, else the default one if it exists."""
    if isinstance(config, Settings):
        return config.config
    if named := config or os.environ.get("INBOXD_CONFIG"):
        return absolute(named)
    return path if os.path.lexists(path := default_config()) else None


def read_config(path: str) -> dict[str, Any]:
    """The config's top-level keys, checked."""
    try:
        return options.parse_options(_read_toml(path), TOP_LEVEL_KEYS)
    except UsageError as error:
        raise ConfigError(f"{path}: {error}") from None


def configured(settings: Settings, name: str, parse: Callable[[dict[str, Any]], T]) -> T | None:
    """What the config's table of that name comes to, if there is one. Raises ConfigError."""
    if (table := read_config(settings.config).get(name) if settings.config else None) is None:
        return None
    try:
        if not isinstance(table, dict):
            raise UsageError(f"write it as one [{name}] table")
        if misplaced := table.keys() & TOP_LEVEL_KEYS:
            raise UsageError(f"{min(misplaced)}: it must come before the first table")
        return parse(table)
    except InboxdError as error:
        raise ConfigError(f"{settings.config}: {name}: {error}") from None


def _good_keys(path: str | None) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    with suppress(ConfigError):
        for key, value in _read_toml(path).items() if path else ():
            with suppress(UsageError):
                keys |= options.parse_options({key: value}, TOP_LEVEL_KEYS)
    return keys


def _read_toml(path: str) -> dict[str, Any]:
    import tomllib

    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read().rstrip("\x1a")
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"{path}: it is not UTF-8 text; save it as UTF-8") from None
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"{path}: not valid TOML: {error}{_typing_hint(text)}") from None


def _typing_hint(text: str) -> str:
    if text.lstrip().startswith("```"):
        return "; remove the Markdown fence around it"
    if any(quote in text for quote in "\u201c\u201d\u2018\u2019"):
        return '; it has curly quotes, where TOML needs "straight" ones'
    if "\xa0" in text:
        return "; it has no-break spaces, where TOML needs plain ones"
    if "\\" in text:
        return "; a string with a backslash goes in 'single quotes'"
    return "; strings need quotes, and true and false are lower case"


def default_roots() -> list[str]:
    claude = os.environ.get("CLAUDE_CONFIG_DIR")
    return ["~/.agent-cli/teams", os.path.join(claude, "teams") if claude else CLAUDE_ROOT]


def roots_in_environment() -> list[str]:
    return path_list(os.environ.get("INBOXD_ROOT", ""))


def path_list(listed: str) -> list[str]:
    """A path list, unless the whole of it is one folder: a hook's root may have a colon in it."""
    return [listed] if os.path.isdir(listed) else list(filter(None, listed.split(os.pathsep)))


def real_roots(roots: Sequence[PathArg], state_dir: str, start: str = "") -> tuple[str, ...]:
    """Each folder once and under one name, even if it is mounted in two places."""
    found: dict[object, str] = {}
    for root in (real_path(absolute(root, start)) for root in roots):
        try:
            status = os.stat(root)
            found.setdefault((status.st_dev, status.st_ino), known_name(state_dir, root))
        except OSError:
            found[root] = root
    return tuple(found.values())


def _state_dir(named: PathArg | None) -> str:
    if named := named or os.environ.get("INBOXD_STATE_DIR"):
        return absolute(named)
    return default_state_dir()


def resolve(where: Where, *, keys: dict[str, Any] | None = None) -> Settings:
    """The settings for one call. `keys` is the config, if the caller has read it already."""
    given = options.parse_options(where, _WHERE_PARSERS)
    if confined:
        return confined
    roots = given.get("roots")
    current = given.get("config", CURRENT.get())
    if isinstance(current, Settings) and (keys is None or "config" not in given):
        state_dir = absolute(given.get("state_dir", current.state_dir))
        roots = real_roots(roots or current.roots, state_dir)
        return current._replace(roots=roots, state_dir=state_dir)
    roots = roots or roots_in_environment()
    config = find_config(given.get("config"))
    if keys is None:
        try:
            keys = read_config(config) if config else {}
        except ConfigError:
            # Hooks are told their root, and must go on working while the config is half edited.
            if not roots or "config" in given:
                raise
            keys = _good_keys(config)
    start = os.path.dirname(config) if config and not roots else ""
    state_dir = _state_dir(given.get("state_dir"))
    return Settings(
        real_roots(roots or keys.get("roots") or default_roots(), state_dir, start),
        state_dir,
        config,
        Limits(**{key: keys[key] for key in Limits._fields if key in keys}),
        **{key: keys[key] for key in keys.keys() & {*Settings._fields} - {"roots"}},
    )


def resolve_despite_errors(where: Where) -> Settings:
    return resolve(where, keys=_good_keys(find_config(where.get("config"))))


def with_poll(settings: Settings, poll: object) -> Settings:
    return settings._replace(**options.parse_options({"poll": poll}, TOP_LEVEL_KEYS))


def _folders(variable: str, on_linux: str) -> list[str]:
    """The folders in which a file of ours may be. A new one goes in the first.

    This is not left to platformdirs, whose releases disagree about `XDG_*` on macOS: upgrading it
    would leave a journal behind. Wherever one of them put a file, it is found here.
    """
    usual = "~/Library/Application Support" if sys.platform == "darwin" else on_linux
    folders = [os.path.expanduser(usual)]
    if named := os.environ.get(variable, "").strip():
        if sys.platform != "darwin" and os.path.isabs(named):
            folders = []
        folders.append(os.path.abspath(named))
    return [os.path.join(folder, "inboxd") for folder in folders]


def _config_files(name: str) -> list[str]:
    """The places where a file of that name may be. A new one goes in the first."""
    folders = _folders("XDG_CONFIG_HOME", "~/.config")
    if sys.platform == "darwin":
        folders.append(os.path.expanduser("~/.config/inboxd"))
    return [f"{folder}/{name}" for folder in dict.fromkeys(folders)]


def default_config() -> str:
    """The one that exists, or else where it would go."""
    paths = _config_files("config.toml")
    return next(filter(os.path.lexists, paths), paths[0])


def projects_files() -> list[str]:
    """The lists of projects, the latest first. On macOS, release 0.3 could leave several."""
    found = filter(os.path.exists, _config_files("projects.json"))
    return sorted(found, key=os.path.getmtime, reverse=True)


def projects_file() -> str:
    """It is among the configs, and so outlasts the state folder. A new config does not move it."""
    return next(iter(projects_files()), _config_files("projects.json")[0])


def default_state_dir() -> str:
    def last_used(folder: str) -> float:
        times = [0.0]
        for name in (JOURNAL, f"{JOURNAL}-wal"):
            with suppress(OSError):
                times.append(os.path.getmtime(f"{folder}/{name}"))
        return max(times)

    return max(_folders("XDG_STATE_HOME", "~/.local/state"), key=last_used)
