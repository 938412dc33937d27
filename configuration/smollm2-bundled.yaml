# More training for the bundled drafter of SmolLM2-135M-Instruct, or for another one, on your prompts.
#   tidar train smollm2-bundled model.drafter=FOLDER data.source=prompts.jsonl
model:
  backbone: HuggingFaceTB/SmolLM2-135M-Instruct
  drafter: bundled
  dtype: bfloat16
  num_anchors: 56
data:
  max_length: 384
  max_new_tokens: 160
training:
  output_dir: runs/smollm2-bundled
  per_device_train_batch_size: 3
  train_sampling_strategy: group_by_length
  num_train_epochs: 1
  learning_rate: 1.0e-3
  adam_beta2: 0.95
  warmup_steps: 30
  lr_scheduler_type: linear
  logging_steps: 25
  save_steps: 100
  save_total_limit: 2
  dataloader_pin_memory: false
