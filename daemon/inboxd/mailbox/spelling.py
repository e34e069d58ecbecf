"""One spelling for each path, which every process agrees on.

A Mac's disk ignores case and Unicode form, and a bind mount shows a folder in a second place.
"""

import os
from collections.abc import Container, Iterable
from contextlib import suppress


def _folded(name: str) -> str:
    import unicodedata  # imported late, since most sends do not need it

    return unicodedata.normalize("NFC", name).casefold()


def same_but_for_spelling(name: str, names: Iterable[str]) -> str | None:
    return next((other for other in names if _folded(other) == _folded(name)), None)


def ignores_case(path: str) -> bool:
    """Of the folder that holds `path`, which exists and has a letter in its name."""
    folder, name = os.path.split(path)
    with suppress(OSError):
        return os.path.samestat(os.lstat(path), os.lstat(os.path.join(folder, name.swapcase())))
    return False


def on_disk(folder: str, name: str) -> str:
    """The folder's own name for what `name` opens in it; `name` if that opens nothing."""
    path = os.path.join(folder, name)
    if os.path.lexists(path) and (not name.isascii() or ignores_case(path)):
        with suppress(OSError):
            names = os.listdir(folder)
            return name if name in names else same_but_for_spelling(name, names) or name
    return name


def real_path(path: str) -> str:
    """With no symlink, and each part in the disk's spelling, so that every process agrees on it."""
    real = "/"
    for part in filter(None, os.path.realpath(path).split("/")):
        real = os.path.join(real, on_disk(real, part))
    return real


def _name_file(state_dir: str, status: os.stat_result) -> str:
    return f"{state_dir}/roots/{status.st_dev}-{status.st_ino}"


def known_name(state_dir: str, root: str) -> str:
    """The path under which the journal knows this folder, if that leads to it from here too."""
    with suppress(OSError):
        status = os.stat(root)
        with open(_name_file(state_dir, status), "rb") as file:
            name = os.fsdecode(file.read())
        if name != root and os.path.samestat(os.stat(name), status):
            return real_path(name)
    return root


def give_name(state_dir: str, root: str, in_use: Container[str]) -> str:
    """Note this path as the folder's name, unless it has one. Returns the name that it then has.

    A name that does not lead to the folder from here is replaced, unless it is `in_use`.
    """
    with suppress(OSError):
        path = _name_file(state_dir, os.stat(root))
        with suppress(FileNotFoundError), open(path, "rb") as file:
            name = os.fsdecode(file.read())
            if name == root or name in in_use or known_name(state_dir, root) != root:
                return name
            os.unlink(path)
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        draft = f"{path}.{os.urandom(4).hex()}"
        try:
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as out:
                out.write(os.fsencode(root))
            os.link(draft, path)  # of two processes that start together, only one succeeds
        finally:
            os.unlink(draft)
    return known_name(state_dir, root)


def mounts_under(roots: Iterable[str]) -> frozenset[str]:
    """The places inside these folders at which something is mounted. Linux only."""
    with suppress(OSError), open("/proc/self/mounts", "rb") as mounts:
        inside = tuple(os.fsencode(f"{root}/") for root in roots)
        places = (line.split(b" ")[1].decode("unicode_escape").encode("latin-1") for line in mounts)
        return frozenset(os.fsdecode(place) for place in places if place.startswith(inside))
    return frozenset()
