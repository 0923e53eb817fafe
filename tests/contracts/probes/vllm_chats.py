"""Have vLLM render chat requests, and split answers with its reasoning parsers.

A case names a checkpoint's `folder`. It has `requests` to render, or a `parser` and its `answers`.
"""

from functools import cache

from exchange import answer_each
from transformers import AutoTokenizer
from vllm.config import ModelConfig
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.exceptions import VLLMValidationError
from vllm.reasoning import ReasoningParserManager
from vllm.renderers import hf
from vllm.renderers.chat_utils import parse_chat_messages


@cache
def model_config():
    """Rendering reads only the template from a checkpoint, so one serves for all."""
    return ModelConfig("model", skip_tokenizer_init=True)


def rendered(tokenizer, body):
    """The steps of `HfRenderer.render_messages`, which itself needs a whole engine's config."""
    request = ChatCompletionRequest(model="m", **body)
    tools = request.tools and [tool.model_dump() for tool in request.tools]
    config, template = model_config(), tokenizer.chat_template
    form = hf.resolve_chat_template_content_format(
        template, tools, "auto", tokenizer, model_config=config
    )
    messages, _, _ = parse_chat_messages(request.messages, config, content_format=form)
    arguments = request.build_chat_params(template, "auto").get_apply_chat_template_kwargs()
    try:
        return hf.safe_apply_chat_template(
            config, tokenizer, messages, **arguments | {"tools": tools, "tokenize": False}
        )
    except VLLMValidationError:
        return None


def examine(case):
    tokenizer = AutoTokenizer.from_pretrained(case["folder"])
    if "requests" in case:
        return [rendered(tokenizer, body) for body in case["requests"]]
    arguments = {"chat_template_kwargs": case["arguments"]}
    parser = ReasoningParserManager.get_reasoning_parser(case["parser"])
    request = ChatCompletionRequest(model="m", messages=[], **arguments)
    return [
        parser(tokenizer, **arguments).extract_reasoning(text, request) for text in case["answers"]
    ]


answer_each(examine)
