"""Descriptors and mappings."""
