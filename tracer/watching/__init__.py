"""`leaktop watch`: one service a host, in two stages.

The service itself only reads /proc. `roster` says which processes it watches, `trends` which of them grow,
and `member` when one is worth a closer look. That look is an `investigation`. It runs in a `worker`, one at a
time, so that its memory goes back afterwards and its death does not end the service. What it finds is a
`case` in the `folder`, from which the service learns of it, also after a restart.
"""
