"""The compiled runner: the backbone's code under `torch.compile`, on any device, and as CUDA graphs on a GPU."""
