"""From users' files, datasets and prompts to batches of tokens."""
