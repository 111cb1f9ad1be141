"""What runs in the sandbox. These modules import little, since each batch starts a process anew."""
