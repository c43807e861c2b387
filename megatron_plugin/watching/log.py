"""Writes the statistics log. docs/debugging.md has its format."""

import json
import uuid
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

FORMAT, VERSION = "te-backend statistics", 1
SPOILT_EARLIER = "That weight was spoilt before this step. To find the cause, watch earlier ones."


class Log:
    """A file of its own, so that no job appends to a line that a crash has cut off."""

    def __init__(self, folder: Path, recipes: Mapping[str, str]) -> None:
        started = datetime.now(UTC).strftime("%Y%m%d-%H%M%S-%f")
        self.path = folder / f"statistics-{started}-{uuid.uuid4().hex[:6]}.jsonl"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self.write([{"format": FORMAT, "version": VERSION, "layers": dict(recipes)}])
        except OSError as error:
            raise ValueError(
                f"statistics cannot be written to {folder}: {error.strerror}; "
                "name another statistics_folder"
            ) from None

    def write(self, records: Iterable[Mapping[str, Any]]) -> None:
        lines = [json.dumps(record, separators=(",", ":")) + "\n" for record in records]
        with self.path.open("a", encoding="utf-8") as file:
            file.writelines(lines)
