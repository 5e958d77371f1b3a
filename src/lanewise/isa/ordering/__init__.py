"""Finding missing waits and wait states. Both depend only on the path that a wave takes through the code."""
