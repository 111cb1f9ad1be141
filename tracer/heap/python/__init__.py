"""What a scan knows of CPython: where its objects are, and what the code calls them."""
