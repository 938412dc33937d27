"""What computes the forward of a step: the interface, the plain runner, and the tuned runners in their folders."""
