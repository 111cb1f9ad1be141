"""Unwind tables, compiled from .eh_frame for the recorder to walk."""
