# The quickstart with a DFlash draft: one layer and short blocks, for two CPU cores.
extends: dflash
job_name: SmolLM2-135M-Instruct_DFLASH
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
    num_samples: 192
    max_tokens: 96
    max_seq_len: 512
    epochs: 4
    block_size: 4
    draft_layers: 1
    draft_vocab_size: 2048
    min_acceptance_length: 1.1
  task_0:
    args: {batch-size: 96, part-size: 96}
  task_1:
    args: {batch-tokens: 1024}
  task_2:
    args: {dflash.dflash_num_anchors: 48}
  task_3:
    args: {concurrency: 1, num-requests: 24}
