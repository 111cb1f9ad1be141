"""The BPF recorder, and what turns its records into stacks and totals."""
