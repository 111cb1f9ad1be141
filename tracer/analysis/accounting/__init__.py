"""Where a process's memory is, and where its growth went."""
