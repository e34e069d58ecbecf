"""Matching a file's entries to the journal's rows, where entries may be identical."""

from collections import defaultdict
from collections.abc import Sequence


def align(
    rows: Sequence[tuple[bytes, bool]], entries: Sequence[tuple[bytes, bool]]
) -> list[int | None]:
    """For each entry the index of its row, or None if it is new. Items are (fingerprint, read).

    Twins pair off in order. When some have gone, those are taken to be the read ones and then
    the oldest, since that is how every known program prunes.
    """
    candidates: dict[bytes, list[int]] = defaultdict(list)
    for index, (fingerprint, _) in enumerate(rows):
        candidates[fingerprint].append(index)
    twins: dict[bytes, list[int]] = defaultdict(list)
    for index, (fingerprint, _) in enumerate(entries):
        twins[fingerprint].append(index)
    matches: list[int | None] = [None] * len(entries)
    for fingerprint, present in twins.items():
        remaining = candidates.get(fingerprint, [])
        if (gone := len(remaining) - len(present)) > 0:
            read = [index for index in remaining if rows[index][1]]
            fewer_read = len(read) - sum(entries[index][1] for index in present)
            pruned = set(read[: max(0, min(gone, fewer_read))])
            unread = (index for index in remaining if not rows[index][1])
            pruned.update(next(unread) for _ in range(gone - len(pruned)))
            remaining = [index for index in remaining if index not in pruned]
        for entry, row in zip(present, remaining, strict=False):
            matches[entry] = row
    return matches
