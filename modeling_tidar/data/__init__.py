"""Reading what users give the command: files, datasets and prompts."""
