"""Reads settings as YAML nodes, not values, so that errors have lines and no alias is expanded."""

import difflib
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn

import yaml

LARGEST_FILE = 1 << 20
MOST_VALUES = 100_000  # in a setting that is read whole, with its aliases expanded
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
        raise ValueError(f"{self.where}: {self.name} is {_text(self.node)!r}; {advice}")

    def text(self) -> str:
        if self.is_empty or not isinstance(self.node, yaml.ScalarNode):
            self.refuse("give it one value")
        return _text(self.node)

    def flag(self) -> bool:
        if _word(self.node) not in FLAGS:
            self.refuse("set it to true or false")
        return FLAGS[_word(self.node)]

    def number(self, least: int) -> int:
        text = _text(self.node)
        if not re.fullmatch(r"[0-9]+(_[0-9]+)*", text) or len(text) > 30 or int(text) < least:
            self.refuse(f"set it to a whole number, {least} or more")
        return int(text)

    def path(self) -> Path | None:
        """A relative path starts at the file that holds it."""
        if not isinstance(self.node, yaml.ScalarNode):
            self.refuse("set it to a file's path")
        if self.is_empty or not _text(self.node):
            return None
        return Path(self.source).parent / Path(_text(self.node)).expanduser()

    def choice(self, names: Collection[str]) -> str:
        spellings = {name.lower(): name for name in names}
        if _word(self.node) not in spellings:
            self.refuse(f"did you mean {_nearest(_word(self.node), names)!r}?")
        return spellings[_word(self.node)]

    def check_name(self, noun: str, names: Collection[str]) -> None:
        if self.name not in map(str.lower, names):
            raise ValueError(
                f"{self.where}: there is no {noun} {self.name!r}; "
                f"did you mean {_nearest(self.name, names)!r}?"
            )

    def entries(self, noun: str) -> list["Entry"]:
        """Those of a mapping, with what its `<<` keys merge in. Its own win, as in any YAML."""
        found: dict[str, Entry] = {}
        pending, seen = [] if self.is_empty else [self.node], set()
        while pending:
            mapping = pending.pop()
            if mapping in seen:
                continue
            seen.add(mapping)
            if not isinstance(mapping, yaml.MappingNode):
                raise ValueError(f"{_where(self.source, mapping)}: write '{noun}: value' lines")
            own: dict[str, Entry] = {}
            for key, node in mapping.value:
                entry = Entry(self.source, _where(self.source, key), _word(key), node)
                if key.tag.endswith(":merge"):
                    pending += node.value[::-1] if isinstance(node, yaml.SequenceNode) else [node]
                elif own.setdefault(entry.name, entry) is not entry:
                    raise ValueError(f"{entry.where}: {entry.name} is set twice; keep one")
            found |= {name: entry for name, entry in own.items() if name not in found}
        return list(found.values())

    def fields(self, noun: str, names: Collection[str]) -> dict[str, "Entry"]:
        """A mapping's entries that have a value, by their names, which must be among `names`."""
        entries = self.entries(noun)
        for entry in entries:
            entry.check_name(noun, names)
        return {entry.name: entry for entry in entries if not entry.is_empty}

    def items(self) -> list["Entry"]:
        """Those of a list. Any other value stands for a list of one."""
        if not isinstance(self.node, yaml.SequenceNode):
            return [] if self.is_empty else [self]
        return [self._replace(where=_where(self.source, n), node=n) for n in self.node.value]

    def check_size(self) -> None:
        pending = [self.node]
        for _ in range(MOST_VALUES):
            pending += _children(pending.pop())
            if not pending:
                return
            if len(pending) > MOST_VALUES:
                break
        self.refuse(f"with its aliases expanded, keep it within {MOST_VALUES:,} values")

    def nodes(self) -> Iterator[yaml.Node]:
        """Every node in the value, once. An alias is the very node that its anchor marks."""
        pending, seen = [self.node], set()
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                yield node
                pending += _children(node)


def read(path: Path, named_by: str) -> Entry:
    try:
        with path.open("rb") as file:
            text = file.read(LARGEST_FILE + 1)
        if len(text) > LARGEST_FILE:
            raise ValueError(f"{path} is larger than 1 MiB, so it is no settings file")
        root = yaml.compose(text, yaml.SafeLoader)
    except OSError as error:
        raise ValueError(f"{named_by} names {path}: {error.strerror}") from None
    except (yaml.YAMLError, RecursionError) as error:
        hint = "\nPut quotes around a pattern that begins with *." if "alias" in str(error) else ""
        raise ValueError(f"{path} is not valid YAML: {error}{hint}") from None
    return Entry(str(path), str(path), named_by, root or _represent(None))


def from_values(values: object, name: str) -> Entry:
    """Lets settings that were given in Python take the same checks as a file's."""
    return Entry(name, name, name, _represent(values))


def _represent(value: object) -> yaml.Node:
    if hasattr(value, "items"):  # OmegaConf's mappings are no dicts
        pairs = [(_represent(key), _represent(item)) for key, item in value.items()]
        return yaml.MappingNode("tag:yaml.org,2002:map", pairs)
    if isinstance(value, list | tuple):
        return yaml.SequenceNode("tag:yaml.org,2002:seq", [_represent(item) for item in value])
    return yaml.ScalarNode(f"tag:yaml.org,2002:{'null' if value is None else 'str'}", str(value))


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [value for _, value in node.value]
    return node.value if isinstance(node, yaml.SequenceNode) else []


def _where(source: str, node: yaml.Node) -> str:
    return f"{source}, line {node.start_mark.line + 1}" if node.start_mark else source


def _text(node: yaml.Node) -> str:
    return node.value.strip() if isinstance(node, yaml.ScalarNode) else "a list or mapping"


def _word(node: yaml.Node) -> str:
    return _text(node).lower().replace("-", "_")


def _nearest(word: str, names: Collection[str]) -> str:
    spellings = {name.lower(): name for name in names}
    return spellings[difflib.get_close_matches(word, spellings, n=1, cutoff=0)[0]]
