"""What goes into a step: the sources of guesses, and the planner that chooses among them."""
