"""Tokenizers as the packages of vLLM's image choose them, and those that ship their own code."""

import json
import logging
from importlib.resources import files

import pytest
from transformers import AutoConfig, AutoTokenizer

from common.targets.chat import Chat
from common.targets.target import Target
from tests.support.tiny import save_tiny_model

MESSAGES = [{"role": "user", "content": "Why is the sky blue?"}]
MISTRAL_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
    "{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
# As Kimi's does, it logs a warning for each call of `encode` that has keyword arguments.
WARNING_TOKENIZER = """\
import logging

from transformers import PreTrainedTokenizerFast


class AcmeTokenizer(PreTrainedTokenizerFast):
    def encode(self, text, **settings):
        if settings:
            logging.getLogger("acme").warning("encode got %s", settings)
        return super().encode(text, **settings)
"""


def save_ministral_files(folder):
    """Ministral's small files: Mistral's own `tekken.json`, beside the same in HF's format."""
    pytest.importorskip("mistral_common", reason="needs the packages of vLLM's image")
    from transformers.integrations.mistral import convert_tekken_tokenizer

    folder.mkdir(parents=True)
    # The package has a real one. Its first tokens are enough, and load much faster.
    tekken = json.loads((files("mistral_common") / "data/tekken_240911.json").read_bytes())
    tekken["vocab"] = tekken["vocab"][:1048]
    tekken["config"] |= {"num_vocab_tokens": 1048, "default_vocab_size": 2048}
    (folder / "tekken.json").write_text(json.dumps(tekken))
    tokenizer = convert_tekken_tokenizer(str(folder / "tekken.json"))
    tokenizer.chat_template = MISTRAL_TEMPLATE
    tokenizer.save_pretrained(folder)
    text = {"model_type": "ministral3", "vocab_size": 2048}
    config = AutoConfig.for_model("mistral3", text_config=text, tie_word_embeddings=False)
    config.save_pretrained(folder)
    return folder


@pytest.mark.image
def test_a_checkpoint_with_tekken_json_is_rendered_as_mistral_renders_it(tmp_path):
    folder = save_ministral_files(tmp_path / "ministral")
    mistrals = AutoTokenizer.from_pretrained(folder)
    assert type(mistrals).__name__ == "MistralCommonBackend"
    wanted = mistrals.apply_chat_template(MESSAGES)["input_ids"]
    assert Chat(Target(str(folder))).prompt_ids(MESSAGES) == wanted


@pytest.mark.image
@pytest.mark.media
@pytest.mark.parametrize("processor_class", ["PixtralProcessor", "LlavaProcessor"])
def test_a_processor_beside_tekken_json_reads_control_tokens_as_such(tmp_path, processor_class):
    folder = save_ministral_files(tmp_path / "ministral")
    settings = {"image_processor_type": "PixtralImageProcessor", "processor_class": processor_class}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    tokenizer = Target(str(folder)).processor.tokenizer
    assert tokenizer.encode("<s>[INST]", add_special_tokens=False) == [1, 3]


def test_a_tokenizer_that_warns_of_keyword_arguments_stays_quiet(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "py"))
    folder = save_tiny_model(tmp_path / "acme")
    wanted = Chat(Target(str(folder))).prompt_ids(MESSAGES)
    (folder / "acme_tokens.py").write_text(WARNING_TOKENIZER)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["auto_map"] = {"AutoTokenizer": [None, "acme_tokens.AcmeTokenizer"]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    target = Target(str(folder), trust_remote_code=True)
    assert type(target.tokenizer).__name__ == "AcmeTokenizer"
    with caplog.at_level(logging.WARNING):
        assert Chat(target).prompt_ids(MESSAGES) == wanted
    assert not [record for record in caplog.records if record.name == "acme"]
