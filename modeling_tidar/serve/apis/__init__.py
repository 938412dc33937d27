"""The three APIs: chat and text completions, responses, and messages."""
