"""The uprobe engine."""
