"""A file of records that outlasts a full disk, and the removal of its folder."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path


class RecordFile:
    """Each write lands whole or not at all. When the file takes no more, a new one is begun.

    `new_name` gives names that sort in the order of the calls. Every file begins with `header`.
    `on_failure` is given each error, and none is raised.
    """

    def __init__(
        self,
        folder: Path,
        new_name: Callable[[], str],
        header: bytes,
        on_failure: Callable[[OSError], None],
    ) -> None:
        self._folder, self._new_name, self._header = folder, new_name, header
        self._on_failure = on_failure
        self.path: Path | None = None
        self._begin(b"")

    def append(self, records: bytes) -> None:
        if self.path is None or not self._extend(self.path, records):
            self._begin(records)

    def _extend(self, path: Path, records: bytes) -> bool:
        size = None
        try:
            with path.open("r+b") as file:  # "ab" would make a removed file anew, with no header
                size = file.seek(0, os.SEEK_END)
                file.write(records)
        except OSError as error:
            self._on_failure(error)
            if size is not None:
                self._cut_back(path, size)
            return False
        return True

    def _cut_back(self, path: Path, size: int) -> None:
        try:
            os.truncate(path, size)
        except OSError:
            self.path = None  # nothing may follow half a record

    def _begin(self, records: bytes) -> None:
        path = self._folder / self._new_name()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self._header + records)
        except OSError as error:
            self._on_failure(error)
            with contextlib.suppress(OSError):
                path.unlink()
        else:
            self.path = path
