"""Reads where a process's memory is, without stopping it. What the readings mean is for `analysis` to say."""
