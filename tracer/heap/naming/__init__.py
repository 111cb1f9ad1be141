"""Turns what marking has found into names: of types, of roots, and of owners."""
