"""The adapter round a stock causal LM: all that we know of how Transformers names, wraps and masks one."""
