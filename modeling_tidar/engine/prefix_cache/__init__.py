"""The prefix cache: lets a prompt start from the KV cache of an earlier text that starts with the same tokens."""
