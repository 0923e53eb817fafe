# Query, dump, train and bench for an EAGLE3 draft.
# A recipe that extends this sets hf_model. docs/recipes.md explains each variable.
pipeline:
  global_vars:
    engine: vllm
    dump_engine: <<global_vars.engine>>
    bench_engine: <<global_vars.engine>>
    train_model: <<global_vars.hf_model>>
    lora: null
    data: Magpie-Align/Magpie-Llama-3.1-Pro-300K-Filtered
    column: null
    trust_remote_code: null
    num_samples: null
    write_prompts: null
    # A logged request's own settings beat these two, but not a value that a recipe gives.
    unless_logged: {max_tokens: 2048, temperature: 0}
    max_tokens: <<global_vars.unless_logged.max_tokens>>
    max_seq_len: 4096
    max_truncated_share: null
    temperature: <<global_vars.unless_logged.temperature>>
    top_p: null
    top_k: null
    chat_template: null
    chat_template_kwargs: null
    media_root: null
    fetch_media: null
    store: null
    max_dump_gb: null
    start_from: null
    learning_rate: null
    epochs: 1
    draft_vocab_size: 32000
    draft_length: null
    bench_data: <<global_vars.data>>
    min_acceptance_length: null
    min_speedup: null
    nodes: 1
    gpus_per_node: 1
    tensor_parallel: null
    train_nodes: 1
    array: "0"
    time: "04:00:00"
    container: null

  engine_args:
    tensor-parallel-size: <<global_vars.tensor_parallel>>
    trust-remote-code: <<global_vars.trust_remote_code>>
    chat-template: <<global_vars.chat_template>>
  environment:
    HF_MODEL_CKPT: <<global_vars.hf_model>>
  slurm_config:
    nodes: <<global_vars.nodes>>
    gpus_per_node: <<global_vars.gpus_per_node>>
    time: <<global_vars.time>>
    container: <<global_vars.container>>

  task_0:
    script: common/<<global_vars.engine>>/query.sh
    args:
      model: <<global_vars.hf_model>>
      lora: <<global_vars.lora>>
      data: <<global_vars.data>>
      column: <<global_vars.column>>
      save: /scratchspace/data
      num-samples: <<global_vars.num_samples>>
      write-prompts: <<global_vars.write_prompts>>
      max-tokens: <<global_vars.max_tokens>>
      max-total-length: <<global_vars.max_seq_len>>
      max-truncated-share: <<global_vars.max_truncated_share>>
      temperature: <<global_vars.temperature>>
      top-p: <<global_vars.top_p>>
      top-k: <<global_vars.top_k>>
      media-root: <<global_vars.media_root>>
      fetch-media: <<global_vars.fetch_media>>
      chat-template-kwargs: <<global_vars.chat_template_kwargs>>
    slurm_config:
      array: <<global_vars.array>>

  task_1:
    script: common/eagle3/dump_offline_data_<<global_vars.dump_engine>>.sh
    args:
      lora: <<global_vars.lora>>
      input-data: /scratchspace/data
      output-dir: /scratchspace/offline_hidden_states
      max-seq-len: <<global_vars.max_seq_len>>
      max-truncated-share: <<global_vars.max_truncated_share>>
      store: <<global_vars.store>>
      max-gb: <<global_vars.max_dump_gb>>
      media-root: <<global_vars.media_root>>
    environment:
      HF_MODEL_CKPT: <<global_vars.train_model>>
    slurm_config:
      array: <<global_vars.array>>

  task_2:
    script: common/eagle3/train_eagle.sh
    args:
      model.model_name_or_path: <<global_vars.train_model>>
      model.lora: <<global_vars.lora>>
      model.draft_name_or_path: <<global_vars.start_from>>
      model.trust_remote_code: <<global_vars.trust_remote_code>>
      data.offline_data_path: /scratchspace/offline_hidden_states
      data.max_truncated_share: <<global_vars.max_truncated_share>>
      training.output_dir: /scratchspace/eagle3
      training.training_seq_len: <<global_vars.max_seq_len>>
      training.learning_rate: <<global_vars.learning_rate>>
      training.num_train_epochs: <<global_vars.epochs>>
      eagle.draft_vocab_size: <<global_vars.draft_vocab_size>>
    slurm_config:
      nodes: <<global_vars.train_nodes>>

  task_3:
    script: common/specdec_bench/quick_check.sh
    args:
      engine: <<global_vars.bench_engine>>
      lora: <<global_vars.lora>>
      draft-model-dir: /scratchspace/export
      before-model-dir: <<global_vars.start_from>>
      data: <<global_vars.bench_data>>
      draft-length: <<global_vars.draft_length>>
      chat-template-kwargs: <<global_vars.chat_template_kwargs>>
      media-root: <<global_vars.media_root>>
      fetch-media: <<global_vars.fetch_media>>
      min-acceptance-length: <<global_vars.min_acceptance_length>>
      min-speedup: <<global_vars.min_speedup>>
