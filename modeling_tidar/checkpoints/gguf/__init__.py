"""Reads GGUF, the format of llama.cpp: what a name means, and the config, tensors and tokenizer of a file."""
