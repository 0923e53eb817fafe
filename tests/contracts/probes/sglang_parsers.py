"""Give command lines and request bodies to an SGLang release's own parser and checks.

Its hook for speculative decoding reads the configs of the target and the draft. They are stubs.
"""

import argparse
import inspect
from importlib import import_module
from types import SimpleNamespace

from absent import make_up
from exchange import answer_each

# torch and transformers must not take the made-up packages for real ones.
import_module("torch._inductor.compile_fx")
import_module("torch._inductor.select_algorithm")
import_module("torch.utils.flop_counter")
import_module("transformers")
make_up("triton", "torchvision", "sgl_kernel", "flashinfer", "IPython", "gguf")

server_args = import_module("sglang.srt.server_args")
hook = import_module("sglang.srt.arg_groups.speculative_hook")
requests = import_module("sglang.srt.managers.io_struct")
sampling = import_module("sglang.srt.sampling.sampling_params")

config = import_module("transformers").LlamaConfig(architectures=["LlamaForCausalLM"])
import_module("sglang.srt.hf_transformers").get_config = lambda *_, **__: config
hook.model_config_of = lambda _: SimpleNamespace(hf_config=config, hf_text_config=config)

parser = argparse.ArgumentParser(exit_on_error=False)
server_args.ServerArgs.add_cli_args(parser)


def command_faults(words):
    # An earlier hook would take these two from the machine.
    arguments, unknown = parser.parse_known_args(["--device=cuda", "--page-size=1", *words])
    hook.handle_speculative_decoding(server_args.ServerArgs.from_cli_args(arguments))
    return [f"no flag {word}" for word in unknown]


def body_faults(body):
    requests.GenerateReqInput(**body).normalize_batch_and_arguments()
    known = inspect.signature(sampling.SamplingParams).parameters
    return [f"no parameter {name}" for name in body["sampling_params"] if name not in known]


def chat_faults(body):
    protocol = import_module("sglang.srt.entrypoints.openai.protocol")
    protocol.ChatCompletionRequest.model_validate(body)
    faults = [f"ignores {n}" for n in body.keys() - protocol.ChatCompletionRequest.model_fields]
    read = {"meta_info", "response_token_ids"}
    return faults + [
        f"no {n}" for n in read - set(protocol.ChatCompletionResponseChoice.model_fields)
    ]


def examine(case):
    if "path" in case:
        return {"faults": chat_faults(case["body"])}
    if "words" in case:
        return {"faults": command_faults(case["words"])}
    if "body" in case:
        return {"faults": body_faults(case["body"])}
    return {"flags": list(parser._option_string_actions)}


answer_each(examine)
