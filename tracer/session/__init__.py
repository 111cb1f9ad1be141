"""Runs a trace, a series of scans or a check, and publishes what they find as snapshots.

loop         goes round for the length of a run, and is what the views read
traces       the processes of a run; `relatives` finds more of them, and `joining` makes one snapshot of all
trace        one process: its engine, the `naming` of its stacks, and its verdicts
scanning     one scan beside a trace, at the times that `schedule` chooses
inspection   scans without a trace, for `leaktop scan`
check        `run --fail-on-leak`
doctor       `leaktop doctor`
"""
