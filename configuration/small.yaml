# The small model, from scratch, on your text.
#   tidar train small data.source=corpus.txt
model:
  tokenizer: openai-community/gpt2
  block_size: 4  # A model this small gains nothing from a larger block: see docs/results.md.
  alpha: 1.0
  loss_chunk_size: 1024
data:
  max_length: 256
training:
  output_dir: runs/small
  per_device_train_batch_size: 4
  max_steps: 2000
  learning_rate: 1.0e-3
  weight_decay: 0.1
  warmup_steps: 100
  lr_scheduler_type: cosine
  logging_steps: 25
  save_steps: 100
  save_total_limit: 2
  dataloader_pin_memory: false
