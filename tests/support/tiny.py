"""A real Llama, tokenizer and chat template, small enough to run in milliseconds."""

import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from common.targets.twin.build import stand_in_tokenizer

TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n"
    "{% if enable_thinking is false %}plainly: {% endif %}{% endif %}"
)
END = 1
SHAPE = {
    "vocab_size": 272,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "initializer_range": 0.05,
    "eos_token_id": END,
    "bos_token_id": 0,
    "pad_token_id": None,
}


def tiny_network(model_type="llama", seed=0, **changes):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SHAPE | changes))
    for name, weight in model.named_parameters():
        # At its initial value, a norm that is skipped or misread would go unnoticed.
        if "norm" in name:
            weight.data += torch.rand_like(weight)
    return model.eval()


def save_tiny_model(folder, template=TEMPLATE, **changes):
    stand_in_tokenizer(template).save_pretrained(folder)
    tiny_network(**changes).save_pretrained(folder)
    return folder


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_prompts(path, count):
    return write_jsonl(path, ({"prompt": f"Say {n * 7919} {'ab' * (n % 5)}"} for n in range(count)))


def tiny_recipe(folder, model, prompts=40):
    write_prompts(folder / "prompts.jsonl", prompts)
    (folder / "tiny.yaml").write_text(f"""\
extends: eagle3
pipeline:
  global_vars:
    engine: hf
    hf_model: {model}
    data: prompts.jsonl
    max_tokens: 24
    max_seq_len: 128
    learning_rate: 3e-3
    draft_vocab_size: 128
  slurm_config: {{mem: 8G}}
  task_0:
    args: {{part-size: 2, batch-size: 2}}
  task_2:
    args:
      data.held_out_share: 0.2
      training.max_steps: 80
      training.save_steps: 10
  task_3:
    args: {{output-length: 24}}
""")
    return str(folder / "tiny.yaml")
