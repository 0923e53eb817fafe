"""Tell a step which of its values are only a template's defaults, which a logged request beats.

They are known by the variable that they come from. Their place would not do: the recipe that a
run keeps, like that of `--to-yaml`, has the template merged in.
"""

from common.options.declaration import canonical
from common.options.step import SamplingOptions

from ..recipe.arguments import Word
from ..recipe.nodes import Node
from ..recipe.variables import REFERENCE
from .tasks import PlannedTask

VARIABLE = "unless_logged"


def _is_default(value: Node | None, variables: Node) -> bool:
    """Whether an argument, as it is written, leads from variable to variable into `VARIABLE`."""
    for _ in variables.entries:
        reference = value and REFERENCE.fullmatch(value.text)
        if not reference:
            return False
        name = reference[1].removeprefix("global_vars.")
        if name.startswith(f"{VARIABLE}."):
            return True
        value = variables.get(name)
    return False


def name_the_defaults(tasks: list[PlannedTask], root: Node) -> None:
    """Give `--unless-logged` to each step that answers prompts. `root` is the merged recipe."""
    variables = root.get("pipeline", "global_vars")
    if not (variables and variables.get(VARIABLE)):
        return
    of_the_query: list[str] = []
    for task in tasks:
        declaration = task.declaration
        if not (declaration and issubclass(declaration, SamplingOptions)):
            continue
        arguments = root.nearest(("pipeline", task.name, "args")).entries
        written = {canonical(key): value for key, value in arguments.items()}
        defaults = []
        for setting, option in declaration.logged_options().items():
            is_inherited = option in task.inherited and setting in of_the_query
            if is_inherited or _is_default(written.get(option), variables):
                defaults.append(setting)
        if task.makes("conversations"):
            of_the_query = defaults
        if task.options and not task.gives(VARIABLE):
            text = f"--unless-logged={','.join(defaults) or 'none'}"
            task.words.append(Word(text, variables.entries[VARIABLE].at))
            task.parse()
