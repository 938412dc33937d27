# The paper's run: every weight of Qwen2.5-1.5B trains on 50B tokens, at length 4,096, with the learning rate falling
# from 1e-5 to 3e-6. The paper's data is not public, and the batch and warm-up are our choice.
# On 8 GPUs a step is 8 x 2 x 32 rows, or 2.1M tokens. This recipe has not been run at that size.
#   torchrun --nproc-per-node 8 --no-python tidar train qwen2.5-1.5b data.source=HuggingFaceFW/fineweb-edu
model:
  backbone: Qwen/Qwen2.5-1.5B
  dtype: float32
  block_size: 16
  alpha: 1.0
  loss_chunk_size: 1024
data:
  streaming: true
  max_length: 4096
training:
  output_dir: runs/qwen2.5-1.5b
  per_device_train_batch_size: 2
  gradient_accumulation_steps: 32
  max_steps: 24000
  learning_rate: 1.0e-5
  lr_scheduler_type: cosine_with_min_lr
  lr_scheduler_kwargs: {min_lr: 3.0e-6}
  warmup_steps: 240
  bf16: true
  gradient_checkpointing: true
  accelerator_config: {dispatch_batches: false}  # Rows differ in length, so each process collates its own.
  logging_steps: 10
  save_steps: 500
  save_total_limit: 3
