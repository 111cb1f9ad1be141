"""leaktop: which call stacks of a running process hold unfreed memory, and whether that is a leak."""

__version__ = "0.1.0"
