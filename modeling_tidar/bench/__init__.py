"""Speed against stock `generate` and other peers. Private: the `tidar bench` command is its interface."""
