"""How soon a steady leak has its verdict. Views quote these, so this imports nothing."""

SHORTEST_SPAN = 16.0  # seconds; any shorter, and the rise after an attach passes for a leak
SAMPLES_NEEDED = 15  # recorded blocks
