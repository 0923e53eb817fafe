"""The chat template of a twin that lacks its model's own."""


def stand_in_template(content: str) -> str:
    """A template that loses no part of a row. `content` is the Jinja for a message's content."""
    return (
        "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
        "{% for message in messages %}<|start|>{{ message.role }}\n"
        "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>"
        "{% endif %}"
        + content
        + "{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
        "<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    )
