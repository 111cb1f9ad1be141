"""The gate engine: getting the gate into the target, steering it, and checking on it."""
