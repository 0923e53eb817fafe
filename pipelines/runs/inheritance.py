"""A recipe's sampling, lengths and chat template reach its benchmark from its query."""

import json

from common.options.declaration import Inherits, Writes, options_marked

from ..recipe.arguments import Word
from .tasks import PlannedTask


def _writes_conversations(task: PlannedTask) -> bool:
    return any(option.mark(Writes) == Writes("conversations") for option, _ in task.paths(Writes))


def _inherit(task: PlannedTask, query: PlannedTask) -> None:
    assert task.options
    for option in options_marked(type(task.options), Inherits).values():
        mark = option.mark(Inherits)
        assert mark
        name = mark.name or option.name
        value = query.value(name)
        if task.gives(option.name) or not query.gives(name) or value is None:
            continue
        text = value if isinstance(value, str) else json.dumps(value)
        task.words.append(Word(f"{option.spelling}={text}", query.source_of(name)))
        task.parse()
        if task.options is None:
            # Such as answers of one token, which have no step to measure.
            task.words.pop()
            task.parse()
        elif isinstance(value, str) and value in query.local_inputs:
            task.local_inputs[value] = query.local_inputs[value]


def follow_the_query(tasks: list[PlannedTask]) -> None:
    """A query that is skipped or reused counts too: it still says how the model is used."""
    query = None
    for task in tasks:
        if _writes_conversations(task):
            query = task
        elif query and task.options and task.options.follows_the_query:
            _inherit(task, query)
