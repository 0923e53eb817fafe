# The quickstart: a real model through all four stages, sized for two CPU cores.
extends: eagle3
job_name: SmolLM2-135M-Instruct_EAGLE3
model:
  id: HuggingFaceTB/SmolLM2-135M-Instruct
  type: llama
  layers: 30
  hidden_size: 576
  attention_heads: 9
  kv_heads: 3
  vocab_size: 49152
  weights: {format: bf16, gb: 0.27}
pipeline:
  global_vars:
    hf_model: /hf-local/HuggingFaceTB/SmolLM2-135M-Instruct
    engine: hf
    data: examples/prompts/train.jsonl
    bench_data: examples/prompts/bench.jsonl
    num_samples: 384
    max_tokens: 96
    max_seq_len: 512
    learning_rate: 1e-3
    epochs: 4
    draft_vocab_size: 4096
    min_acceptance_length: 1.2
  task_0:
    args: {batch-size: 64, part-size: 128}
  task_1:
    args: {batch-tokens: 1024}
  task_3:
    args: {output-length: 96, concurrency: 24}
