"""Give command lines and request bodies to a vLLM release's own parsers.

Each answer lists the `faults` that the parsers would let pass, such as a field that they ignore.
"""

import dataclasses
import typing
from importlib import import_module
from importlib.util import find_spec

from exchange import answer_each
from vllm import platforms
from vllm.platforms.cpu import CpuPlatform

platforms._current_platform = CpuPlatform()

REQUESTS = {
    "/v1/completions": "openai.completion.protocol.CompletionRequest",
    "/v1/chat/completions": "openai.chat_completion.protocol.ChatCompletionRequest",
    "/inference/v1/generate": "scale_out.token_in_token_out.protocol.GenerateRequest",
    "/tokenize": "serve.tokenize.protocol.TokenizeChatRequest",
}


def entry(name):
    module, _, attribute = name.rpartition(".")
    return getattr(import_module(f"vllm.{module}"), attribute)


# The module moved in 0.33.
if find_spec("vllm.entrypoints.common") and find_spec("vllm.entrypoints.common.cli_args"):
    cli_args = import_module("vllm.entrypoints.common.cli_args")
else:
    cli_args = import_module("vllm.entrypoints.launchers.cli_args")
parser = cli_args.make_arg_parser(entry("utils.argparse_utils.FlexibleArgumentParser")())
parser.exit_on_error = False
VARIABLES = entry("envs.environment_variables")


def literals(annotation):
    if isinstance(annotation, str):
        return {annotation}
    return set().union(*map(literals, typing.get_args(annotation)))


def speculation_faults(config):
    """vLLM checks these only once it has the checkpoints."""
    fields = {field.name for field in dataclasses.fields(entry("config.SpeculativeConfig"))}
    faults = [f"no speculative key {key}" for key in config.keys() - fields]
    if config["method"] not in literals(entry("config.speculative.SpeculativeMethod")):
        faults.append(f"no method {config['method']}")
    return faults


def command_faults(words):
    arguments, unknown = parser.parse_known_args(words)
    arguments.subparser = "serve"
    cli_args.validate_parsed_serve_args(arguments)
    # vLLM would look for the checkpoint.
    arguments.model = "."
    engine = entry("engine.arg_utils.AsyncEngineArgs").from_cli_args(arguments)
    faults = [f"no flag {word}" for word in unknown]
    if engine.speculative_config:
        faults += speculation_faults(engine.speculative_config)
    if engine.kv_transfer_config:
        connectors = entry("distributed.kv_transfer.kv_connector.factory.KVConnectorFactory")
        if engine.kv_transfer_config.kv_connector not in connectors._registry:
            faults.append(f"no connector {engine.kv_transfer_config.kv_connector}")
    for name in engine.model_class_overrides.values():
        if not find_spec(name.partition(":")[0]):
            faults.append(f"no module for {name}")
    return faults


def body_faults(path, body):
    request = entry(f"entrypoints.{REQUESTS[path]}")
    request.model_validate(body)
    ignored = body.keys() - request.model_fields.keys()
    sampling = entry("sampling_params.SamplingParams").__struct_fields__
    ignored |= body.get("sampling_params", {}).keys() - set(sampling)
    return [f"ignores {name}" for name in sorted(ignored)]


def examine(case):
    if "words" in case:
        return {"faults": command_faults(case["words"])}
    if "body" in case:
        return {"faults": body_faults(case["path"], case["body"])}
    return {"flags": list(parser._option_string_actions), "variables": list(VARIABLES)}


answer_each(examine)
