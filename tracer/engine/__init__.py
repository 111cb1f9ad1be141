"""The recorder, and the two engines that feed it."""
