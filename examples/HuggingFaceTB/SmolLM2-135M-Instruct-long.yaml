# The quickstart with ten times the data, most of it from prompts that the target writes itself.
# It takes about two hours on two CPU cores.
extends: ./SmolLM2-135M-Instruct.yaml
job_name: SmolLM2-135M-Instruct_EAGLE3_long
pipeline:
  global_vars:
    num_samples: null
    write_prompts: 2176
    max_tokens: 160
    max_seq_len: 1024
    epochs: 3
    draft_vocab_size: 8192
    min_acceptance_length: 1.5
  task_0:
    args: {batch-size: 128}
  task_2:
    args:
      data.held_out_share: 0.02
      training.lr_scheduler_type: warmup_stable_decay
      training.state_noise: 0.5
      eagle.eagle_architecture_config.fc_norm: true
      eagle.eagle_architecture_config.norm_output: true
