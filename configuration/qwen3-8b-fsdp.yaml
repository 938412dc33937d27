# The paper's larger run: every weight of Qwen3-8B trains on 150B tokens. FSDP shards the weights, their gradients and
# the optimizer's state over all processes. The paper's data is not public, and the batch and warm-up are our choice.
# On 8 GPUs a step is 8 x 1 x 64 rows, or 2.1M tokens. This recipe has only been run on a tiny backbone, on CPUs.
#   torchrun --nproc-per-node 8 --no-python tidar train qwen3-8b-fsdp data.source=HuggingFaceFW/fineweb-edu
model:
  backbone: Qwen/Qwen3-8B
  dtype: float32
  block_size: 16
  alpha: 1.0
  loss_chunk_size: 1024
data:
  streaming: true
  max_length: 4096
training:
  output_dir: runs/qwen3-8b
  per_device_train_batch_size: 1
  gradient_accumulation_steps: 64
  max_steps: 72000
  learning_rate: 1.0e-5
  lr_scheduler_type: cosine_with_min_lr
  lr_scheduler_kwargs: {min_lr: 3.0e-6}
  warmup_steps: 720
  bf16: true
  fsdp: true  # On CPUs, Accelerate runs DDP in its place.
  gradient_checkpointing: true
  accelerator_config:
    dispatch_batches: false  # Rows differ in length, so each process collates its own.
    gradient_accumulation_kwargs: {sync_each_batch: true}  # Otherwise each process holds whole gradients.
  logging_steps: 10
  save_steps: 500
  save_total_limit: 3
