"""What the build needs besides a compiler."""
