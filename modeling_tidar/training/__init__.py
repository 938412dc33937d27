"""Training from a recipe. Private: the `tidar train` command is its interface."""
