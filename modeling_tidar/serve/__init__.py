"""Writes answers for `tidar generate`, `tidar chat` and `tidar serve`, and serves them in OpenAI's dialect."""
