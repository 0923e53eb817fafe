"""Lay one recipe over another: mappings merge, lists replace, and null removes."""

from common.options.declaration import canonical
from slurm_factory.settings import SlurmConfig

from .nodes import Node

ARGUMENTS = ("args", "engine_args")
_SETTING_LISTS = (*ARGUMENTS, "environment")


def _nested(entries: dict[str, Node]) -> list[tuple[str, Node]]:
    """`training.lr: x` is `training: {lr: x}`, so that either spelling overrides the other."""
    pairs = []
    for key, node in entries.items():
        head, dot, rest = key.partition(".")
        pairs.append((head, Node({rest: node}, node.at)) if head and dot and rest else (key, node))
    return pairs


def merge_arguments(base: dict[str, Node], over: dict[str, Node]) -> dict[str, Node]:
    """Null stays, since it may have to remove a flag that a list or a wider scope gave."""
    merged: dict[str, tuple[str, Node]] = {}
    for key, node in (*_nested(base), *_nested(over)):
        _, earlier = merged.pop(canonical(key), (key, Node(None, node.at)))
        if isinstance(node.value, dict):
            node = Node(merge_arguments(earlier.entries, node.value), node.at)
        merged[canonical(key)] = (key, node)
    return dict(merged.values())


def _edit_list(items: list[Node], edits: Node, path: tuple[str, ...]) -> Node | None:
    """A mapping over a list: numbers pick items, and other keys change single settings."""
    numbers = {str(number): number for number in range(len(items))}
    if edits.entries.keys() <= numbers.keys():
        changed = list(items)
        for key, node in edits.entries.items():
            changed[numbers[key]] = merge(items[numbers[key]], node, (*path, key))
        return Node([item for item in changed if item.value is not None], edits.at)
    if path[-1] in _SETTING_LISTS and not any(key.isdigit() for key in edits.entries):
        return Node([*items, edits], edits.at)
    return None


def _null_stays(null: Node, path: tuple[str, ...], removes: bool) -> bool:
    """It stays where it is a value, and where it may yet remove what a wider scope gives."""
    if path[-1] == "gpus_per_node" or {"global_vars", "environment"} & set(path[:-1]):
        return True
    if path[-2:-1] != ("slurm_config",) or removes:
        return False
    # A misspelt key stays too, to be reported. A key that is merely left empty says nothing.
    return path[-1] not in SlurmConfig.model_fields or (bool(null.text) and len(path) > 2)


def _is_set(entries: dict[str, Node], key: str) -> bool:
    return key in entries and entries[key].value is not None


def merge(base: Node | None, over: Node, path: tuple[str, ...] = ()) -> Node:
    if not isinstance(over.value, dict):
        return over
    if base is not None and isinstance(base.value, list):
        return (_edit_list(base.value, over, path) or over).moved(base.at)
    entries = {}
    if base:
        entries = dict(base.entries)
    if path and path[-1] in ARGUMENTS and "global_vars" not in path:
        return Node(merge_arguments(entries, over.value), over.at)
    for key, node in over.value.items():
        if node.value is None and not _null_stays(node, (*path, key), _is_set(entries, key)):
            entries.pop(key, None)
        else:
            entries[key] = merge(entries.get(key), node, (*path, key))
    # An override of one value does not make the command line the home of all around it.
    return Node(entries, base.at if base and not base.at.built_in else over.at)
