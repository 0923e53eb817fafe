"""Lay one recipe over another: mappings merge, lists replace, and null removes."""

from common.options.declaration import canonical
from slurm_factory.settings import SlurmConfig

from .nodes import Node
from .reader import MAX_DEPTH, too_large

ARGUMENTS = ("args", "engine_args")
_SETTING_LISTS = (*ARGUMENTS, "environment")


def _nested(entries: dict[str, Node]) -> list[tuple[str, Node]]:
    """`training.lr: x` is `training: {lr: x}`, so that either spelling overrides the other."""
    pairs = []
    for key, node in entries.items():
        if key.count(".") >= MAX_DEPTH:
            raise too_large(f"a key's dots nest it more than {MAX_DEPTH} deep", node.at)
        head, dot, rest = key.partition(".")
        pairs.append((head, Node({rest: node}, node.at)) if head and dot and rest else (key, node))
    return pairs


def merge_arguments(*layers: dict[str, Node]) -> dict[str, Node]:
    """Null stays, since it may have to remove a flag that a list or a wider scope gave."""
    # By option: its last spelling and value, and the mappings since it last had another value.
    found: dict[str, tuple[str, Node, list[dict[str, Node]]]] = {}
    for key, node in (pair for layer in layers for pair in _nested(layer)):
        _, _, mappings = found.pop(canonical(key), (key, node, []))
        if isinstance(node.value, dict):
            mappings.append(node.value)
        else:
            mappings.clear()
        found[canonical(key)] = (key, node, mappings)
    merged = {}
    for key, node, mappings in found.values():
        merged[key] = node
        if mappings:
            merged[key] = Node(merge_arguments(*mappings), node.at)
    return merged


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
