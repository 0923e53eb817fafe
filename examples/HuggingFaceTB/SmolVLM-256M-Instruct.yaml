# A real vision model through all four stages, on generated images, sized for two CPU cores.
# vLLM cannot give this family's states, so every stage runs on transformers.
extends: eagle3
job_name: SmolVLM-256M-Instruct_EAGLE3
model:
  id: HuggingFaceTB/SmolVLM-256M-Instruct
  type: idefics3
  layers: 30
  hidden_size: 576
  attention_heads: 9
  kv_heads: 3
  vocab_size: 49280
  media: [image]
  weights: {format: bf16, gb: 0.51}
pipeline:
  global_vars:
    hf_model: /hf-local/HuggingFaceTB/SmolVLM-256M-Instruct
    engine: hf
    data: examples/prompts/images.jsonl # The benchmark takes the rows that training leaves.
    num_samples: 80
    max_tokens: 64
    max_seq_len: 256
    epochs: 5
    draft_vocab_size: 1024
    min_acceptance_length: 1.1
  engine_args:
    # One tile for an image. The default, 17, takes a CPU half a minute.
    mm-processor-kwargs: '{"do_image_splitting": false}'
  task_0:
    args: {batch-size: 40, part-size: 40}
  task_1:
    args: {batch-tokens: 1024}
  task_3:
    args: {draft-length: 3, concurrency: 1, num-requests: 16}
