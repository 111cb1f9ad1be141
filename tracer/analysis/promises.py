"""How soon a steady leak has its verdict. Views quote this, so it imports nothing."""

SAMPLES_NEEDED = 15  # recorded blocks; fewer may be a few one-offs
