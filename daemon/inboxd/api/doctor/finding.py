"""Something that is wrong, and what to do about it."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    kind: str
    file: str
    problem: str
    remedy: str
    fixed: bool = False


# A finding, with the repair that `--fix` makes if one is safe. It returns what it did.
Check = tuple[Finding, Callable[[], str] | None]
