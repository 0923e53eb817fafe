"""Read YAML into nodes. It builds the tree from the parser's events, so limits bite early."""

import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from common.prompts.text import open_text, undecodable_at

from ..findings import Finding, Place, RecipeError
from .nodes import Node, typed

MAX_CHARACTERS = 2**20
MAX_DEPTH = 32
MAX_NODES = 20_000
MAX_OPTIONS = 300
MAX_ARGUMENT_BYTES = 2**17 - 1
"""Linux starts no program with a longer argument."""

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_CORE_TAGS = re.compile(r"tag:yaml.org,2002:(str|int|float|bool|null|map|seq)|!")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]")
_LINE_END = re.compile("[\n\x85\u2028\u2029]")


def too_large(what: str, at: Place) -> RecipeError:
    fix = "a recipe is a few dozen lines; keep data in files of its own"
    return RecipeError(Finding.error("too-large", what, at, fix))


def require_short_argument(text: str, at: Place) -> None:
    if len(text.encode(errors="replace")) > MAX_ARGUMENT_BYTES:
        raise too_large(f"an argument may have {MAX_ARGUMENT_BYTES:,} bytes, as Linux allows", at)


class _Builder:
    def __init__(self, text: str, origin: Place, findings: list[Finding]) -> None:
        self._origin, self._findings = origin, findings
        self._lines = _LINE_END.split(text)
        self._events: Iterator[yaml.Event] = iter(yaml.parse(text, _LOADER))
        # Each anchor's node, with the nodes, characters and depth that an alias to it brings.
        self._anchors: dict[str, tuple[Node, int, int, int]] = {}
        self._nodes = self._characters = self._deepest = 0

    def place(self, line: int) -> Place:
        if self._origin.source:
            return self._origin
        line = min(line, len(self._lines) - 1)
        return Place(self._origin.file, line + 1, self._lines[line])

    def _syntax(self, message: str, at: Place, fix: str) -> RecipeError:
        return RecipeError(Finding.error("syntax", message, at, fix))

    def document(self) -> Node:
        documents = [
            self._node(next(self._events), 0)
            for event in self._events
            if isinstance(event, yaml.DocumentStartEvent)
        ]
        filled = [node for node in documents if node.value is not None]
        if len(filled) > 1:
            raise self._syntax("a second YAML document", filled[1].at, "keep one recipe in a file")
        if filled:
            return filled[0]
        return Node(None, self.place(0))

    def _count(self, nodes: int, characters: int, depth: int, at: Place) -> None:
        self._nodes += nodes
        self._characters += characters
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise too_large(f"values are nested more than {MAX_DEPTH} deep", at)
        if self._nodes > MAX_NODES or self._characters > MAX_CHARACTERS:
            limits = f"{MAX_NODES:,} values or {MAX_CHARACTERS:,} characters"
            raise too_large(f"with its aliases expanded, the file has over {limits}", at)

    def _node(self, event: yaml.Event, depth: int) -> Node:
        at = self.place(event.start_mark.line if event.start_mark else 0)
        anchor = getattr(event, "anchor", None)
        if isinstance(event, yaml.AliasEvent):
            if anchor not in self._anchors:
                message = f"the alias *{anchor} names no finished anchor, or makes a cycle"
                raise self._syntax(message, at, "define it above, or quote text that starts with *")
            node, nodes, characters, height = self._anchors[anchor]
            self._count(nodes, characters, depth + height, at)
            return node
        tag = getattr(event, "tag", None)
        if tag and not _CORE_TAGS.fullmatch(tag):
            raise self._syntax(
                f"the tag {tag} is not supported", at, "quote text that starts with !"
            )
        nodes, characters, deepest, self._deepest = self._nodes, self._characters, self._deepest, 0
        self._count(1, len(getattr(event, "value", "")), depth, at)
        node = self._content(event, at, depth)
        if anchor:
            weight = (self._nodes - nodes, self._characters - characters, self._deepest - depth)
            self._anchors[anchor] = (node, *weight)
        self._deepest = max(self._deepest, deepest)
        return node

    def _content(self, event: yaml.Event, at: Place, depth: int) -> Node:
        if isinstance(event, yaml.ScalarEvent):
            if "\0" in event.value:
                raise self._syntax("a value holds a NUL character", at, "remove it")
            quoted = bool(event.style) or str(event.tag).endswith("str")
            return Node(event.value if quoted else typed(event.value), at, event.value)
        children: list[Node] = []
        merge_keys = set()
        while not isinstance(child := next(self._events), yaml.CollectionEndEvent):
            if isinstance(child, yaml.ScalarEvent) and child.value == "<<" and not child.style:
                merge_keys.add(len(children))
            children.append(self._node(child, depth + 1))
        if isinstance(event, yaml.SequenceStartEvent):
            return Node(children, at)
        return Node(self._mapping(children, merge_keys), at)

    def _mapping(self, children: list[Node], merge_keys: set[int]) -> dict[str, Node]:
        entries: dict[str, Node] = {}
        inherited: dict[str, Node] = {}
        for number in range(0, len(children), 2):
            key, value = children[number : number + 2]
            if not key.is_scalar:
                raise self._syntax(
                    "a key must be plain text", key.at, "quote text with { or [ in it"
                )
            if number in merge_keys:
                for source in value.value if isinstance(value.value, list) else [value]:
                    if not isinstance(source.value, dict):
                        raise self._syntax("<< merges only mappings", key.at, "write <<: *anchor")
                    inherited = source.entries | inherited
            elif key.text in entries:
                message = f"{key.text} is given twice; first on line {entries[key.text].at.line}"
                fix = "rename or remove one of them"
                self._findings.append(Finding.error("duplicate-key", message, key.at, fix))
            else:
                entries[key.text] = value.moved(key.at)
        return inherited | entries


def parse_yaml(text: str, origin: Place, findings: list[Finding]) -> Node:
    """Faults that leave the rest readable go to `findings`. An `origin` with a source is kept."""
    builder = _Builder(text, origin, findings)
    unprintable = _UNPRINTABLE.search(text)
    bad = undecodable_at(text)
    if unprintable:
        bad = unprintable.start()
    if bad is not None:
        at = builder.place(text.count("\n", 0, bad))
        message = "the file holds bytes that are not text"
        raise RecipeError(Finding.error("syntax", message, at, "save it as UTF-8"))
    try:
        return builder.document()
    except yaml.MarkedYAMLError as error:
        line = 0
        if error.problem_mark:
            line = error.problem_mark.line
        begun = line
        if error.context_mark:
            begun = error.context_mark.line
        # These are noticed only further down.
        at = builder.place(
            begun if re.search("quoted|simple key|flow", str(error.context)) else line
        )
        fix = "check the indentation, and quote a value that holds `: ` or ` #`"
        if "\xa0" in builder.place(max(line - 1, 0)).source:
            at = builder.place(max(line - 1, 0))
        if "\t" in at.source or "\xa0" in at.source:
            fix = "use plain spaces, not tabs or no-break spaces"
        elif at.source.startswith("```"):
            fix = "remove the Markdown fence around the recipe"
        message = ", ".join(filter(None, (error.problem, error.context)))
        raise RecipeError(Finding.error("syntax", f"not valid YAML: {message}", at, fix)) from None
    except (yaml.YAMLError, UnicodeError) as error:
        message = f"not valid YAML: {error}"
        raise RecipeError(Finding.error("syntax", message, origin, "save it as UTF-8")) from None


def read_mapping(path: Path, shown: str, findings: list[Finding]) -> Node:
    try:
        with open_text(path) as stream:
            text = stream.read(MAX_CHARACTERS + 1)
    except UnicodeError as error:
        message = f"it is not text: {error}"
        raise RecipeError(
            Finding.error("syntax", message, Place(shown), "save it as UTF-8")
        ) from None
    except (OSError, EOFError) as error:
        reason = getattr(error, "strerror", None) or error
        raise RecipeError(
            Finding.error(
                "missing-file", f"cannot read it: {reason}", Place(shown), "check the path"
            )
        ) from None
    if len(text) > MAX_CHARACTERS:
        raise too_large(f"the file has over {MAX_CHARACTERS:,} characters", Place(shown))
    root = parse_yaml(text, Place(shown), findings)
    if not isinstance(root.value, dict):
        what = "is not a mapping of keys to values"
        if root.value is None:
            what = "is empty"
        fix = "start from a copy of one of the examples"
        raise RecipeError(Finding.error("wrong-type", f"the file {what}", root.at, fix))
    return root
