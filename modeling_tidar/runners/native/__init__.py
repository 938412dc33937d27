"""The native runner: a whole step in one call into C++. It is never copied into checkpoints."""
