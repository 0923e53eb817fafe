# The quickstart with five times the data, most of it from prompts that the target writes itself.
# It takes one to three hours on two CPU cores.
extends: eagle3
job_name: SmolLM2-135M-Instruct_EAGLE3_long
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
    write_prompts: 1408
    max_tokens: 160
    max_seq_len: 1024
    learning_rate: 1e-3
    epochs: 2
    draft_vocab_size: 16384
    min_acceptance_length: 1.5
  task_0:
    args: {batch-size: 128, part-size: 128}
  task_1:
    args: {batch-tokens: 1024}
  task_2:
    args:
      data.held_out_share: 0.02
      training.lr_scheduler_type: warmup_stable_decay
      training.state_noise: 0.5
      eagle.eagle_attention_init: copy
      eagle.eagle_architecture_config: {intermediate_size: 768, fc_norm: true, norm_output: true}
  task_3:
    args: {eagle-topk: 3, num-draft-tokens: 4}
