# A DFlash draft of one layer and three drafted tokens, for two CPU cores.
# The three recipes of block drafts share their data, so --from trains one on another's dump.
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
    max_tokens: 160
    max_seq_len: 512
    learning_rate: 1e-3
    block_size: 4
    draft_layers: 1
    draft_vocab_size: 4096
    min_acceptance_length: 1.1
  task_0:
    args: {batch-size: 128, part-size: 128}
  task_1:
    args: {batch-tokens: 1024, aux-layers: "1,14,26"} # EAGLE3's three, in place of five.
  task_2:
    args:
      data.held_out_share: 0.05
      training.max_steps: 900
      training.lr_scheduler_type: warmup_stable_decay
      training.state_noise: 0.5
      dflash.dflash_num_anchors: 64
      dflash.dflash_position_weights: dpace
      dflash.dflash_architecture_config: {intermediate_size: 768}
  task_3:
    args: {concurrency: 1, output-length: 96}
