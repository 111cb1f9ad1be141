"""Everything that renders the model. Nothing here knows of BPF or ptrace."""
