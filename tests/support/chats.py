"""Targets that have only a chat template, and conversations with them."""

import json
import re
from itertools import groupby

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from common.engines.protocol import Answer
from common.generation.recorded import tokenise
from common.generation.turns import Rounds
from common.prompts.prompt_set import Prompt, Rejects
from common.targets.chat import Chat
from common.targets.target import Target
from tests.support.tiny import SHAPE

_MARKER = re.compile(r"<\|\w+\|?>|<\w+\|>|<\uff5c[^\uff5c]+\uff5c>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]")


def save_chat(folder, template, *stops):
    """A checkpoint without weights. Each byte is a token, and so is each marker of `template`."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({token: number for number, token in enumerate(letters)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(sorted({"<s>", *stops, *_MARKER.findall(template)}))
    core.add_tokens(["<think>", "</think>"])
    PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token=stops[0], chat_template=template
    ).save_pretrained(folder)
    config = SHAPE | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    config |= {"vocab_size": 1024, "eos_token_id": list(map(core.token_to_id, stops))}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


class Speaker:
    """Runs the query and the dump's tokenising on a template, and tells the results as text."""

    def __init__(self, folder, **arguments):
        target = Target(str(folder))
        self.chat, self.decode = Chat(target, arguments=arguments), target.tokenizer.decode

    def turns(self, conversation):
        """Each run of tokens that carry loss, after all the tokens before it."""
        found = []
        for sample in conversation.samples:
            at = 0
            for bit, run in groupby(sample.loss_mask):
                start, at = at, at + len(list(run))
                if bit:
                    ids = sample.input_ids
                    found.append((self.decode(ids[:start]), self.decode(ids[start:at])))
        return found

    def tokenised(self, messages, max_length=10**6):
        return tokenise(Prompt(0, "rows.jsonl:7", messages), self.chat, max_length)

    def dumped(self, messages):
        return self.turns(self.tokenised(messages))

    def queried(self, messages, *answers):
        """The conversation in which the target generates `answers`, for as long as it goes on."""
        prompts = [Prompt(0, "rows.jsonl:7", messages)]
        rounds = Rounds(prompts, self.chat, Rejects(), max_tokens=999, max_length=10**6, seed=0)
        for answer in answers:
            for turn in rounds.next_turns():
                rounds.record(turn, Answer(self.chat.encode(answer)))
        return rounds.conversations[0]


def user(text):
    return {"role": "user", "content": text}


def assistant(text, reasoning=None, *calls):
    message = {"role": "assistant", "content": text}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = list(calls)
    return message
