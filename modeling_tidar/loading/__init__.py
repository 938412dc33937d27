"""From a name, `drafter=` and `weights=` to a model."""
