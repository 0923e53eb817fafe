"""A chat template for the tiny model that shows a row's tools, and a tool to show."""

from tests.support import tiny

TEMPLATE = (
    "{% for t in tools or [] %}<|start|>tool {{ t.function.name }}<|end|>\n{% endfor %}"
    + tiny.TEMPLATE
)
PARAMETERS = {
    "type": "object",
    "properties": {"unit": {"enum": ["C", "F"]}},
    "required": ["unit"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": PARAMETERS}}]
