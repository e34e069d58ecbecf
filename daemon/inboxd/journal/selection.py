"""How a subscription's selection is stored.

Release 0.1 compares these bytes to tell whether a subscription has changed, and unpacks exactly
four filters. So what is written here never changes. A new field goes in a key of its own, and only
when it is set; keys that are not known here are ignored.
"""

import json
from functools import lru_cache

from inboxd.values.address import Address, Scope
from inboxd.values.subscription import Filter, Selection


def encode(selection: Selection) -> str:
    filter_ = selection.filter
    return json.dumps(
        {
            "roots": sorted(selection.scope.roots),
            "inboxes": [[each.member, each.team] for each in selection.scope.addresses],
            "filter": [filter_.types, filter_.skip_types, filter_.senders, filter_.kind],
            "mark_read": selection.mark_read,
            "force": selection.force,
        }
    )


@lru_cache(maxsize=256)
def decode(text: str) -> Selection:
    keys = json.loads(text)
    types, skip_types, senders, kind, *_ = keys["filter"]
    return Selection(
        Scope(tuple(keys["roots"]), tuple(Address(*each) for each in keys["inboxes"])),
        Filter(tuple(types), tuple(skip_types), tuple(senders), kind),
        keys["mark_read"],
        keys["force"],
    )
