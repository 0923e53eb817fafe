# The quickstart with five times the data, most of it from conversations that the target writes itself.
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
    write_prompts: 640
    max_tokens: 160
    max_seq_len: 1024
    learning_rate: 1e-3
    epochs: 2
    draft_vocab_size: 16384
    min_acceptance_length: 1.5
  task_0:
    # A second turn often repeats the first answer, and the draft must learn to copy from there.
    args: {batch-size: 128, part-size: 128, written-turns: 2}
  task_1:
    args: {batch-tokens: 1024}
  task_2:
    args:
      data.held_out_share: 0.02
      training.lr_scheduler_type: warmup_stable_decay
      training.state_noise: 0.5
      eagle.eagle_attention_init: copy
      eagle.eagle_architecture_config:
        # Half the target's MLP: a step of the draft is bound by reading its weights.
        intermediate_size: 768
        # Wide heads, most of whose channels rope hardly turns, find a repeated phrase far back.
        num_attention_heads: 3
        num_key_value_heads: 1
        head_dim: 192
        rope_theta: 1e10
        fc_norm: true
        norm_output: true
  task_3:
    args: {eagle-topk: 3, num-draft-tokens: 4}
