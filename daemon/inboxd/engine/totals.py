"""The subscriber that counts how attempts ended."""

import threading
from dataclasses import dataclass, field

from inboxd.values.notices import Delivered, DeliveryDead, DeliveryFailed, Notice


@dataclass
class Totals:
    delivered: int = 0
    failed: int = 0
    dead: int = 0
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def count(self, notice: Notice) -> None:
        with self._lock:
            self.delivered += isinstance(notice, Delivered)
            self.failed += isinstance(notice, DeliveryFailed)
            self.dead += isinstance(notice, DeliveryDead)
