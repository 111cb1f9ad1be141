"""Records every allocator call of the many short processes that a check meets, at a few milliseconds each.

install      puts native/tap into a process as it starts, and has the loader bind the allocator's names to it
exchange     the one BPF object that all processes share, and the rings through which their reports come
tapped       one process: its place in those tables, its ledger, and its stacks
ledger       the blocks that a process has outstanding
engine       shows a ledger as an `Engine`, for the few processes that last and grow
"""
