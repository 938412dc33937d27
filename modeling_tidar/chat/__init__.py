"""From messages to tokens, and from a model's text to reasoning, content and tool calls. It knows no HTTP."""
