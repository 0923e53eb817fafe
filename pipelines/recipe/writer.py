"""Write nodes as YAML that reads back as the same nodes."""

from collections.abc import Iterator

import yaml

from .nodes import Node, typed


def _events(node: Node) -> Iterator[yaml.Event]:
    if isinstance(node.value, dict):
        yield yaml.MappingStartEvent(None, None, True)
        for key, child in node.value.items():
            yield yaml.ScalarEvent(None, None, (key != "<<", True), key)
            yield from _events(child)
        yield yaml.MappingEndEvent()
    elif isinstance(node.value, list):
        yield yaml.SequenceStartEvent(None, None, True)
        for child in node.value:
            yield from _events(child)
        yield yaml.SequenceEndEvent()
    else:
        text = "null" if node.value is None else node.text
        unambiguous = type(typed(text)) is type(node.value)
        yield yaml.ScalarEvent(None, None, (unambiguous, True), text)


def to_yaml(root: Node) -> str:
    opening = (yaml.StreamStartEvent(), yaml.DocumentStartEvent())
    closing = (yaml.DocumentEndEvent(), yaml.StreamEndEvent())
    return str(yaml.emit([*opening, *_events(root), *closing], width=10_000))
