# The long recipe with a DSpark draft: one layer and three drafted tokens, for two CPU cores.
# With --from and a run of SmolLM2-135M-Instruct-long, it trains on that run's dump.
extends: dspark
job_name: SmolLM2-135M-Instruct_DSPARK_long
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
    block_size: 3
    draft_layers: 1
    draft_vocab_size: 4096
  task_0:
    # A second turn often repeats the first answer, and the draft must learn to copy from there.
    args: {batch-size: 128, part-size: 128, written-turns: 2}
  task_1:
    args: {batch-tokens: 1024, aux-layers: "1,14,26"} # EAGLE3's three, in place of five.
  task_2:
    args:
      data.held_out_share: 0.02
      training.lr_scheduler_type: warmup_stable_decay
      training.state_noise: 0.5
      training.optim: muon
      dspark.dflash_num_anchors: 56
      dspark.markov_rank: 128
      dspark.dflash_architecture_config: {intermediate_size: 768}
