"""Names as the disk spells them. A Mac's ignores case and Unicode form, and we must not."""

import os
from collections.abc import Iterable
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
