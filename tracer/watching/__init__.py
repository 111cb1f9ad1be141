"""`leaktop watch`: one service a host, in two stages.

The first stage only reads /proc. The second investigates a process that grows. It runs in a worker, one at a
time, so that its memory goes back afterwards and its death does not end the service.

service         the loop, which hands out the worker
roster          which processes are watched
census          reads their sizes, and `trends` says which of them grow
member          one watched process, and when it is worth a closer look
worker          the process that runs an `investigation`, a trim or a detach
case            one investigation's request and result
folder          keeps the cases, so that the service knows them after a restart too
alerts          decides what is news; `notices` sends it, and `outcome` sums up at the end
"""
