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
    num_samples: 576
    max_tokens: 96
    max_seq_len: 512
    learning_rate: 1.5e-3
    epochs: 3
    draft_vocab_size: 4096
    min_acceptance_length: 1.3
  task_0:
    args: {batch-size: 128, part-size: 128}
  task_1:
    args: {batch-tokens: 1024}
  task_2:
    args:
      # Both against overfitting so little data.
      training.weight_decay: 1
      training.state_noise: 0.5
      eagle.eagle_ttt_steps: 2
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
    # A CPU verifies four tokens at little more than the cost of one. A tree spends them best.
    args: {eagle-topk: 3, num-draft-tokens: 4}
