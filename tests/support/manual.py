"""The manual's fenced blocks. A text block is the output of the shell block before it."""

import re
from pathlib import Path
from typing import NamedTuple

from support.jobs import ROOT

README, DOCS = ROOT / "README.md", ROOT / "docs"
PAGES = [README, *sorted(DOCS.glob("*.md"))]
NEEDS = re.compile(r"# Needs a (GPU|cluster|download)\b")
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    page: Path
    line: int
    language: str
    code: str
    output: str = ""

    @property
    def runs_here(self):
        return not NEEDS.match(self.code)


def blocks_of(page):
    text, found, end = page.read_text(), [], 0
    for match in FENCED.finditer(text):
        language, code = match[1] or "text", match[2]
        last = found[-1] if found and "\n#" not in text[end : match.start()] else None
        if language == "text" and last and last.language == "sh" and not last.output:
            found[-1] = last._replace(output=code)
        else:
            found.append(Block(page, text.count("\n", 0, match.start()) + 1, language, code))
        end = match.end()
    return found


BLOCKS = [block for page in PAGES for block in blocks_of(page)]


def pattern_of(quote):
    """A quote has … where it leaves something out."""
    return ".*".join(re.escape(part.strip()) for part in quote.split("…"))
