"""Formats that other tools read. Each format's module has `render(snapshot) -> bytes`."""
