# A drafter for a frozen SmolLM2-135M-Instruct, trained on the model's own answers to your prompts.
#   tidar train smollm2-drafter data.source=prompts.jsonl
model:
  backbone: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: bfloat16  # On a CPU without bfloat16 instructions, float32 is faster.
  freeze_backbone: true
  block_size: 4
  num_anchors: 40
  slot_weights: [0.2, 1.0, 0.8, 0.6]  # The AR side supersedes slot 0, and later slots are reached less often.
  loss_chunk_size: 1024
data:
  max_length: 384
  max_new_tokens: 160
training:
  output_dir: runs/smollm2-drafter
  per_device_train_batch_size: 3
  train_sampling_strategy: group_by_length
  num_train_epochs: 3
  learning_rate: 1.5e-3
  adam_beta2: 0.95
  warmup_steps: 30
  lr_scheduler_type: linear
  logging_steps: 25
  save_steps: 100
  save_total_limit: 2
  dataloader_pin_memory: false
