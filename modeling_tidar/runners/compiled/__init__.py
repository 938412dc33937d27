"""The compiled runner: the step over packed weights, under `torch.compile`."""
