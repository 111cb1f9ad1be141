"""Recordings on disk. docs/internals/format.md describes the format.

To write, `writer` chooses the snapshots, `tables` makes rows of them, and `file` commits those safely. To
read, `loading` checks a file and copies its rows, `decode` makes the model of them, and `recording` offers
that to the views. `schema`, `rows`, `codec`, `samples` and `scans` serve both ways.
"""
