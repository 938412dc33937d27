"""What makes the prefix cache outlast an engine or a process, and the options of a call that steer it."""
