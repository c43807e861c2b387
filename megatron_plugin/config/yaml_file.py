"""Reads settings as YAML nodes, not values, so that errors have lines and no alias is expanded."""

import difflib
import os
import re
import unicodedata
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple, NoReturn

import yaml

from megatron_plugin.runtime.refusal import Refusal

LARGEST_FILE = 1 << 20
MOST_VALUES, MOST_LEVELS = 100_000, 32  # in a file, with its aliases expanded
LONGEST_QUOTE = 200  # of a value in a message
LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # the other takes seconds to reach a limit
# No leading zeros: 010 is eight to some readers, and [10,000] is a list of two.
WHOLE_NUMBER = re.compile(r"0|[1-9](_?[0-9]){0,17}")
# Pasting from a web page leaves no-break spaces, and joining files leaves byte-order marks.
INVISIBLES = str.maketrans({"\xa0": " ", "\ufeff": None})
HINTS = {  # by what the line of a syntax error holds
    r"^ *\t": "Indent with spaces, not tabs.",
    r"^```": "Take the code fence out.",
    r"[\s\[,]\*": "Put quotes around a pattern that begins with *.",
}
FLAGS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


class Entry(NamedTuple):
    """A name and its value. `source` is the file, and `where` adds the line."""

    source: str
    where: str
    name: str
    node: yaml.Node

    @property
    def is_empty(self) -> bool:
        return self.node.tag.endswith(":null")

    def refuse(self, advice: str) -> NoReturn:
        quote = _text(self.node)[:LONGEST_QUOTE]
        raise Refusal(f"{self.where}: {self.name} is {quote!r}; {advice}")

    def text(self) -> str:
        if self.is_empty or not isinstance(self.node, yaml.ScalarNode) or not _text(self.node):
            self.refuse("give it one value")
        return _text(self.node)

    def flag(self) -> bool:
        if _word(self.node) not in FLAGS:
            self.refuse("set it to true or false")
        return FLAGS[_word(self.node)]

    def number(self, least: int) -> int:
        text = _text(self.node)
        if not WHOLE_NUMBER.fullmatch(text) or int(text) < least:
            self.refuse(f"set it to a whole number, {least} or more, in plain digits")
        return int(text)

    def path(self) -> Path | None:
        """A relative path starts at the file that holds it."""
        if not isinstance(self.node, yaml.ScalarNode) or self.node.tag.endswith(":bool"):
            self.refuse("set it to a path, or leave it out")
        if self.is_empty or not _text(self.node):
            return None
        path = os.path.expanduser(_text(self.node))
        if re.search(r"^~|\$[\w{(]", path):
            self.refuse("variables and unknown users are not expanded, so write the path out")
        return Path(self.source).parent / path

    def choice(self, names: Collection[str]) -> str:
        spellings = {name.lower(): name for name in names}
        if self.is_empty:
            self.refuse(f"choose one, such as {next(iter(names))!r}")
        if _word(self.node) not in spellings:
            self.refuse(f"did you mean {_nearest(_word(self.node), names)!r}?")
        return spellings[_word(self.node)]

    def check_name(self, noun: str, names: Collection[str]) -> None:
        if self.name not in map(str.lower, names):
            raise Refusal(
                f"{self.where}: there is no {noun} {self.name!r}; "
                f"did you mean {_nearest(self.name, names)!r}?"
            )

    def entries(self, noun: str) -> list["Entry"]:
        """Those of a mapping, with what its `<<` keys merge in. Its own win, as in any YAML."""
        found: dict[str, Entry] = {}
        pending = [] if self.is_empty else [self.node]
        while pending:
            mapping = pending.pop()
            if not isinstance(mapping, yaml.MappingNode):
                raise Refusal(f"{_where(self.source, mapping)}: write '{noun}: value' lines")
            own: dict[str, Entry] = {}
            for key, node in mapping.value:
                entry = Entry(self.source, _where(self.source, key), _word(key), node)
                if key.tag.endswith(":merge"):
                    pending += node.value[::-1] if isinstance(node, yaml.SequenceNode) else [node]
                elif own.setdefault(entry.name, entry) is not entry:
                    raise Refusal(f"{entry.where}: {entry.name} is set twice; keep one")
            found |= {name: entry for name, entry in own.items() if name not in found}
        return list(found.values())

    def fields(
        self, noun: str, names: Collection[str], keep_empty: Collection[str] = ()
    ) -> dict[str, "Entry"]:
        """A mapping's entries that have a value, by their names, which must be among `names`."""
        entries = self.entries(noun)
        for entry in entries:
            entry.check_name(noun, names)
        return {one.name: one for one in entries if not one.is_empty or one.name in keep_empty}

    def items(self) -> list["Entry"]:
        """Those of a list. Any other value stands for a list of one."""
        if not isinstance(self.node, yaml.SequenceNode):
            return [] if self.is_empty else [self]
        return [self._replace(where=_where(self.source, n), node=n) for n in self.node.value]

    def nodes(self) -> Iterator[yaml.Node]:
        """Every node in the value, once. An alias is the very node that its anchor marks."""
        pending, seen = [self.node], set()
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                yield node
                pending += _children(node)


def read(path: Path, named_by: str) -> Entry:
    path = Path(os.path.expanduser(path))  # Path's own method raises for an unknown user
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise Refusal(f"{named_by} names {path}: {error.strerror}") from None
    if len(content) > LARGEST_FILE:
        raise Refusal(f"{path} is larger than 1 MiB, so it is no settings file")
    text = _decoded(content, path)
    try:
        _check_structure(text, path)
        root = yaml.compose(text, LOADER)
    except yaml.MarkedYAMLError as error:
        raise Refusal(_syntax_error(error, text, path)) from None
    return Entry(str(path), str(path), named_by, root or _represent(None, named_by))


def from_values(values: object, name: str) -> Entry:
    """Lets settings that were given in Python take the same checks as a file's."""
    return Entry(name, name, name, _represent(values, name))


class _Decoder(yaml.reader.Reader):
    """PyYAML's own decoding, of UTF-8 or of UTF-16 with a byte-order mark."""

    def check_printable(self, data: str) -> None:
        """Leaves control characters to `_decoded`, since PyYAML's error would give no line."""


def _decoded(content: bytes, path: Path) -> str:
    def refuse(text_before: str, cause: str) -> NoReturn:
        line = len(f"{text_before}.".splitlines())
        raise Refusal(f"{path}, line {line}: {cause}; save the file as plain UTF-8 text") from None

    try:
        text = _Decoder(content).buffer.removesuffix("\0")  # PyYAML marks the end with a NUL.
    except yaml.reader.ReaderError as error:
        before = content[: error.position].decode(error.encoding)
        refuse(before, f"this is not {error.encoding.upper()}")
    if control := _Decoder.NON_PRINTABLE.search(text):
        refuse(text[: control.start()], f"it holds the control character {control[0]!r}")
    return text.translate(INVISIBLES)


def _check_structure(text: str, path: Path) -> None:
    """Goes by the parser's events, so that it stops at a limit before anything is built."""
    values = documents = 0
    # Of each list or mapping that is still open: its anchor, the count before it, its levels.
    parents: list[tuple[str | None, int, int]] = []
    anchors: dict[str | None, tuple[int, int]] = {}  # the values and levels that each stands for

    def refuse(cause: str) -> NoReturn:
        raise Refusal(f"{_where(str(path), event)}: {cause}")

    for event in yaml.parse(text, LOADER):
        levels = 0
        if isinstance(event, yaml.DocumentStartEvent) and (documents := documents + 1) > 1:
            refuse("a second document begins; take this --- out")
        if re.match(r"!.", tag := getattr(event, "tag", None) or ""):
            refuse(f"the tag {tag} means nothing here; take it out, or put the value in quotes")
        if isinstance(event, yaml.CollectionStartEvent):
            parents.append((event.anchor, values, 1))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, levels = parents.pop()
            anchors[anchor] = values - before, levels
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _, _ in parents):
                refuse(f"*{event.anchor} is inside its own anchor, so it has no end")
            size, levels = anchors.get(event.anchor, (1, 0))
            values += size
        elif isinstance(event, yaml.ScalarEvent):
            values += 1
        if parents and levels >= parents[-1][2]:
            parents[-1] = (*parents[-1][:2], levels + 1)
        if values > MOST_VALUES:
            refuse(f"with its aliases expanded, the file has more than {MOST_VALUES:,} values")
        if len(parents) + levels > MOST_LEVELS:
            refuse(f"with its aliases expanded, the file is more than {MOST_LEVELS} levels deep")


def _syntax_error(error: yaml.MarkedYAMLError, text: str, path: Path) -> str:
    line = error.problem_mark.line if error.problem_mark else 0
    cause = error.problem
    if error.context and (start := error.context_mark):  # a bracket may have opened far above
        place = "" if start.line == line else f" in line {start.line + 1}"
        cause = f"{error.context}{place}, {cause}"
    written = "".join(text.splitlines()[line : line + 1])
    hints = [hint for sign, hint in HINTS.items() if re.search(sign, written)]
    return " ".join([f"{path}, line {line + 1}: this is not valid YAML: {cause}.", *hints])


def _represent(value: object, name: str, level: int = 0) -> yaml.Node:
    if level > MOST_LEVELS:
        raise Refusal(f"{name} holds itself, or is more than {MOST_LEVELS} levels deep")
    inner = partial(_represent, name=name, level=level + 1)
    if hasattr(value, "items"):  # OmegaConf's mappings are no dicts
        pairs = [(inner(key), inner(item)) for key, item in value.items()]
        return yaml.MappingNode("tag:yaml.org,2002:map", pairs)
    if isinstance(value, list | tuple):
        return yaml.SequenceNode("tag:yaml.org,2002:seq", [inner(item) for item in value])
    return yaml.ScalarNode(f"tag:yaml.org,2002:{'null' if value is None else 'str'}", str(value))


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [value for _, value in node.value]
    return node.value if isinstance(node, yaml.SequenceNode) else []


def _where(source: str, node: yaml.Node | yaml.Event) -> str:
    return f"{source}, line {node.start_mark.line + 1}" if node.start_mark else source


def _text(node: yaml.Node) -> str:
    return node.value.strip() if isinstance(node, yaml.ScalarNode) else "a list or mapping"


def _word(node: yaml.Node) -> str:
    return unicodedata.normalize("NFKC", _text(node)[:LONGEST_QUOTE]).lower().replace("-", "_")


def _nearest(word: str, names: Collection[str]) -> str:
    spellings = {name.lower(): name for name in names}
    return spellings[difflib.get_close_matches(word, spellings, n=1, cutoff=0)[0]]
