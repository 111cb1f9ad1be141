"""The recording's tables, and how an older file is brought up to date. See docs/internals/format.md."""

from __future__ import annotations

import sqlite3

from tracer.files.signature import APPLICATION_ID

# Format N is what the first N scripts make, so a release changes the format by adding a script.
# A reader runs those that an older file lacks on a copy of it. Never edit one that was released.
MIGRATIONS = (
    """
    CREATE TABLE frames (
        id INTEGER PRIMARY KEY,
        function TEXT,
        module TEXT,
        offset INTEGER,
        file TEXT,
        line INTEGER,
        language TEXT NOT NULL,
        inlined INTEGER NOT NULL,
        build_id TEXT,
        symbol TEXT
    );
    CREATE TABLE sites (
        id INTEGER PRIMARY KEY,
        kind TEXT NOT NULL,
        allocator TEXT NOT NULL,
        frames TEXT NOT NULL,  -- JSON: ids of frames, innermost first
        complete INTEGER NOT NULL,
        lead INTEGER NOT NULL,  -- index into frames of the program's own function
        pid INTEGER
    );
    CREATE TABLE samples (
        seconds REAL NOT NULL UNIQUE,  -- since the attach
        resident_bytes INTEGER,
        summary TEXT,  -- JSON: target, memory figures, blind spots
        sites BLOB NOT NULL  -- every site's totals, packed
    );
    CREATE TABLE totals (  -- as of the last sample
        rank INTEGER PRIMARY KEY,
        site INTEGER NOT NULL,
        live_bytes INTEGER NOT NULL,
        live_blocks INTEGER NOT NULL,
        bytes_error REAL,
        exact INTEGER NOT NULL,
        allocated_blocks INTEGER NOT NULL,
        freed_blocks INTEGER NOT NULL,
        age REAL,
        verdict TEXT NOT NULL,
        bytes_per_second REAL,
        rate_error REAL,
        blocks_per_second REAL,
        reachability TEXT,  -- JSON
        refers_to TEXT  -- JSON
    );
    CREATE TABLE findings (  -- as of the last sample
        rank INTEGER PRIMARY KEY,
        frames TEXT NOT NULL,  -- JSON: ids of frames
        sites TEXT NOT NULL,  -- JSON: ids of sites
        kind TEXT NOT NULL,
        verdict TEXT NOT NULL,
        live_bytes INTEGER NOT NULL,
        live_blocks INTEGER NOT NULL,
        bytes_per_second REAL,
        rate_error REAL,
        blocks_per_second REAL
    );
    """,
    """
    CREATE TABLE scans (
        seconds REAL NOT NULL UNIQUE,  -- since the attach
        pid INTEGER NOT NULL,
        live_bytes INTEGER NOT NULL,
        lost_bytes INTEGER NOT NULL,
        result BLOB NOT NULL  -- JSON, compressed: owners, losses, and what it found of each site
    );
    CREATE TABLE emptied (  -- sites that allocated, and hold nothing at the end of the run
        site INTEGER PRIMARY KEY,
        allocated_blocks INTEGER NOT NULL,
        exact INTEGER NOT NULL,
        peak INTEGER  -- the most bytes, or descriptors, that it was seen to hold
    );
    ALTER TABLE totals ADD COLUMN evidence TEXT /* JSON */;
    ALTER TABLE findings ADD COLUMN owner TEXT /* JSON */;
    ALTER TABLE findings ADD COLUMN type TEXT;
    ALTER TABLE findings ADD COLUMN sizes TEXT /* JSON */;
    ALTER TABLE findings ADD COLUMN piled_bytes INTEGER;
    ALTER TABLE findings ADD COLUMN evidence TEXT /* JSON */;
    ALTER TABLE findings ADD COLUMN note TEXT;
    ALTER TABLE findings ADD COLUMN pid INTEGER;
    """,
)


def migrate(database: sqlite3.Connection, version: int) -> None:
    """Bring a database from format `version` (0 if it is empty) to the present one."""
    database.executescript(
        f"""
        BEGIN;
        {"".join(MIGRATIONS[version:])}
        PRAGMA application_id = {APPLICATION_ID};
        PRAGMA user_version = {len(MIGRATIONS)};
        COMMIT;
        """
    )
