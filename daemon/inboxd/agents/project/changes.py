"""Changing files so that it can be undone. Every change is made in a draft, and written at the end.

A change leaves a record, with the file's `path`, the `keys` that we added to it or None for a file
of our own, its text `before`, the `digest` of its text after, and the `new_folders` that it needed.
"""

import os
import re
import stat
import subprocess
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from inboxd import FileError, RefusedError
from inboxd.agents.calls import Json
from inboxd.agents.clients import CLIENTS
from inboxd.agents.clients.base import FileChange
from inboxd.agents.project.documents import LINES, meaning, rewritten, with_ours, without_ours
from inboxd.agents.terminal.folder import text_of
from inboxd.mailbox.projects import git_folder, top_of
from inboxd.runtime import disk
from inboxd.runtime.disk import naming
from inboxd.values.text import one_line


def real(path: Path | str) -> Path:
    return Path(os.path.realpath(path))


def digest(text: str) -> int:
    return zlib.crc32(os.fsencode(text))


def read(path: Path) -> str | None:
    with naming(str(path), "read"):
        try:
            if not stat.S_ISREG(path.stat().st_mode):  # reading a pipe would wait for ever
                raise FileError(f"{path} is not a regular file")
        except FileNotFoundError:
            return None
        return os.fsdecode(path.read_bytes())


def mended(path: Path, text: str | None) -> str | None:
    for client in CLIENTS.values():
        text = text and client().repaired(path, text)
    return text


def why_tracked(path: Path) -> str | None:
    """Both a link and the file that it leads to count, each in its own repository."""
    for each in dict.fromkeys((real(path.parent) / path.name, real(path))):
        if not (top := top_of(str(each.parent))):
            continue
        inside = str(each.relative_to(top))  # a bare repository refuses a whole path
        asking = ["git", "-C", top, "--literal-pathspecs", "ls-files", "--", inside]
        # In a git hook, the caller's variables would make git answer for another repository.
        elsewhere = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")
        env = {name: value for name, value in os.environ.items() if name not in elsewhere}
        with suppress(FileNotFoundError):  # with no git here, nobody commits from here
            ran = subprocess.run(asking, env=env, capture_output=True)
            if ran.returncode:
                said = one_line(os.fsdecode(ran.stderr), 300)
                return f"git does not say whether it tracks {each} ({said})"
            if ran.stdout:
                return f"git tracks {each}" + (f", to which {path} leads" if each != path else "")
    return None


def why_unwritable(path: Path) -> str | None:
    """We replace a file in one step, which would get past its mode and part it from its links."""
    with suppress(FileNotFoundError):
        if not (found := path.stat()).st_mode & stat.S_IWUSR or not os.access(path, os.W_OK):
            return f"{path} is read-only"
        if found.st_nlink > 1:
            return f"{path} is hard-linked to another file"
    folder = next(each for each in real(path).parents if each.exists())
    if not folder.stat().st_mode & stat.S_IWUSR or not os.access(folder, os.W_OK):
        return f"{folder} is read-only"
    return None


class FileDraft:
    """The files as they are to be. A link and the file that it leads to are one file here."""

    def __init__(self, records: Iterable[Json] = ()) -> None:
        self._found: dict[Path, str | None] = {}
        self._planned: dict[Path, tuple[Path, str | None]] = {}  # with the name that we know it by
        self._our_folders = {folder for each in records for folder in each["new_folders"]}
        self._may_be_empty: set[str] = set()

    def found(self, path: Path) -> str | None:
        """The text that was on disk when we first looked."""
        if (key := real(path)) not in self._found:
            self._found[key] = read(path)
        return self._found[key]

    def text(self, path: Path) -> str | None:
        return self._planned.get(real(path), (path, self.found(path)))[1]

    def put(self, path: Path, text: str | None) -> None:
        self.found(path)
        self._planned[real(path)] = path, text

    def changed(self) -> list[Path]:
        return [path for path, text in self._planned.values() if text != self.found(path)]

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        planned = dict(self._planned)
        try:
            yield
        except BaseException:
            self._planned = planned
            raise

    def obstacle(self, path: Path) -> str | None:
        """Why the file must not become what is planned for it."""
        if self.text(path) == self.found(path):
            return None
        return why_tracked(path) or why_unwritable(path)

    def make(self, change: FileChange) -> list[Json]:
        """Returns its record, or none if there is nothing to undo."""
        path, before = change.path, None
        if change.keys is None:
            after = text_of(change.content or "")
        else:
            # A copy of a project has our keys with no record. They are not the user's to keep.
            text = mended(path, self.text(path))
            before = _taken_out(path, text, change.keys, text)
            wanted = with_ours(path, meaning(path, before), change.keys)
            found = self.found(path)
            is_so_already = found and meaning(path, found) == wanted
            after = found if found and is_so_already else rewritten(path, before, wanted)
            if wanted == meaning(path, before) or change.is_a_repair:
                self.put(path, after)
                return []
        self.put(path, after)
        parents = map(str, path.parents)
        folders = [
            each for each in parents if each in self._our_folders or not os.path.lexists(each)
        ]
        self._may_be_empty.update(folders)
        return [
            {
                "path": str(path),
                "keys": change.keys,
                "before": before,
                "digest": digest(after),
                "new_folders": folders,
            }
        ]

    def is_as_made(self, record: Json) -> bool:
        text = self.text(Path(record["path"]))
        return text is not None and digest(text) == record["digest"]

    def undo(self, records: Sequence[Json]) -> None:
        """A file that nobody else has changed since gets its very bytes back.

        A run that was killed leaves two records of a file, and either may be the one that holds.
        """
        latest_first = records[::-1]
        for record in sorted(latest_first, key=self.is_as_made, reverse=True):
            path, before = Path(record["path"]), record["before"]
            self._may_be_empty.update(record["new_folders"])
            self._our_folders.update(record["new_folders"])  # the project may have moved
            if record["keys"] is None:
                self.put(path, None)
            else:
                text = before if self.is_as_made(record) else self.text(path)
                self.put(path, _taken_out(path, mended(path, text), record["keys"], before))

    def remove(self, path: Path, folders: Iterable[str]) -> None:
        """Any of `folders` that is then empty goes too."""
        self.put(path, None)
        self._may_be_empty.update(folders)

    def write(self) -> None:
        """If one file cannot be written, those before it are put back."""
        begun = []
        try:
            for path in self.changed():
                if read(path) != self.found(path):
                    raise RefusedError(f"another program has just changed {path}: try again")
                begun.append(path)
                _replace(path, self.text(path))
        except BaseException:
            for path in reversed(begun):
                if read(path) == self.text(path):
                    _replace(path, self.found(path))
            raise
        finally:
            for path in self._planned:
                with suppress(OSError):
                    _unfinished(path).unlink()
            for folder in sorted(self._may_be_empty, reverse=True):
                with suppress(OSError):
                    os.rmdir(folder)

    def is_untouched(self) -> bool:
        return all(read(path) != self.text(path) for path in self.changed())


def _taken_out(path: Path, text: str | None, keys: Json, before: str | None) -> str | None:
    """None, for a file that is there only because of us."""
    if text is None:
        return None
    now, was = meaning(path, text), meaning(path, mended(path, before))
    if (wanted := without_ours(now, keys, was)) == now:
        return text
    text = rewritten(path, text, wanted)
    # What it held before may have been another project's keys, which have gone since.
    is_left_empty = text.strip() in ("", "{}") and (before is None or was)
    return None if is_left_empty and not path.is_symlink() else text


def _unfinished(path: Path) -> Path:
    """The name is fixed, so that the next run can remove what a killed one has left."""
    return path.with_name(f".{path.name}.inboxd-new")


def _replace(path: Path, text: str | None) -> None:
    """In one step, since an agent may be reading it. A link stays one, and a mode is kept."""
    target = real(path)
    with naming(str(path), "write"):
        if text is None:
            target.unlink(missing_ok=True)
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        (unfinished := _unfinished(target)).unlink(missing_ok=True)
        like = target.stat() if target.exists() else None
    disk.save(str(target), os.fsencode(text), mode=0o666, like=like, draft=str(unfinished))


def excluding(paths: Iterable[str]) -> dict[Path, list[str]]:
    """The lines that keep these files out of `git status`, for each repository that has one."""
    lines: dict[Path, list[str]] = {}
    for path in sorted({real(each) for each in paths}):
        if top := top_of(str(path.parent)):
            line = re.sub(r"[\\*?[]", r"\\\g<0>", f"/{path.relative_to(top)}")
            if line not in (known := lines.setdefault(exclude_file(top), [])):
                known.append(line)
    return lines


def exclude_file(top: str) -> Path:
    return Path(git_folder(top), "info/exclude")


def lines_of(path: Path) -> list[str]:
    return list(meaning(path, read(path)).get(LINES, ()))
