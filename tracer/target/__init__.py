"""The traced process: its identity, mappings, ELF files, and ptrace."""
