"""The draft's model card, from the measured figures."""

import re
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from ...data.sources import is_hub_name
from ...engines.vllm.hint import serve_command

FILE = "README.md"


def _text(value: object) -> str:
    """So that a name from a user's file is neither markup nor the end of a table's cell."""
    return re.sub(r"[\\`*_\[\]<>|&#~$]", r"\\\g<0>", " ".join(str(value).split()))


def public_name(name: str) -> str:
    """A Hub id as it is. A path would tell strangers about the cluster, so only its end."""
    return name if is_hub_name(name) else Path(name).name


def model_card(
    results: dict[str, Any], draft: str, trust_remote_code: bool, is_whole_model: bool = False
) -> str:
    model, length = public_name(results["model"]), results["recommended"][0]["draft_length"]
    flags = ["--trust-remote-code"] * trust_remote_code
    serve = serve_command(model, flags, results["algorithm"], draft, length, is_whole_model)
    environment = Environment(
        undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True, autoescape=False
    )
    environment.filters["text"] = _text
    template = environment.from_string(Path(__file__).with_name("card.md.j2").read_text("utf-8"))
    return template.render(
        results | {"model": model, "data": public_name(results["data"])},
        is_on_hub="/" in model,
        serve=" ".join(serve.splitlines()),
    )
