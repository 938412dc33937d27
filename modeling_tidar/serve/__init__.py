"""Answers many requests at once: over HTTP in OpenAI's format, or in the terminal."""
