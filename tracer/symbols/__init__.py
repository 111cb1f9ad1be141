"""Names, source lines and inlined frames for addresses."""
