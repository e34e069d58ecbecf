"""Following the file in which an agent records its session, a JSON object a line."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any


class Transcript:
    def __init__(self, path: str) -> None:
        self.path, self._offset = path, 0
        with suppress(OSError):  # a resumed session's past is of no interest
            self._offset = os.path.getsize(path)

    @property
    def exists(self) -> bool:
        return os.path.exists(self.path)

    def new_rows(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each row that has been finished since the last call, as it is written and as parsed."""
        with suppress(OSError), open(self.path, "rb") as file:
            if os.fstat(file.fileno()).st_size < self._offset:  # it was written afresh
                self._offset = 0
            file.seek(self._offset)
            while (line := file.readline()).endswith(b"\n"):
                self._offset += len(line)
                text = line.decode(errors="replace")
                with suppress(ValueError, RecursionError):
                    if isinstance(row := json.loads(text), dict):
                        yield text, row
