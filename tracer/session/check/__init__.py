"""`run --fail-on-leak`: holds every process of a command at its exit, and scans it.

loop          supervises the command from a thread of its own, and decides when the check is over
examination   what is done at each fork, exec and exit, and what has come of it
examinee      one process image: how its blocks are recorded, and its scan
last_frames   clears stale pointers off the stack of a thread that exits
objects       scans Python processes as they run, to see whether they keep losing objects
sorting       joins a scan with the recorded stacks, and decides what fails the check
losses        adds up the losses of all processes, and makes findings of them
system        tells the system's own tools from the code under test
unjudged      decides whether memory outside the heap leaves a process unchecked
"""
