"""The journal's tables. A change to them is a new item in MIGRATIONS, never an edit.

A migration only adds: tables, indexes, and columns that may be empty. Older releases can then go
on using the file beside newer ones. So `user_version`, which they check, stays 1, and the number
of migrations that have run is the `schema` row of `settings`. Release 0.1 inserts into `settings`,
`entries` and `failures` by position, so those can gain no column.
"""

import sqlite3

from inboxd.values.errors import RefusedError

USER_VERSION = 1  # would go up only for a change that older releases cannot live with

# Names and entries are BLOBs, because sqlite3 rejects text with lone surrogates.
_VERSION_1 = """
CREATE TABLE settings (key TEXT PRIMARY KEY, value) WITHOUT ROWID;

CREATE TABLE inboxes (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    root BLOB NOT NULL, team BLOB NOT NULL, member BLOB NOT NULL,
    revision INTEGER NOT NULL DEFAULT 0,  -- counts changes, so that a stale scan can tell
    file TEXT,                            -- inode and mtime at the last scan
    away_since REAL,                      -- set while it is missing or unreadable
    missing INTEGER NOT NULL DEFAULT 0,
    UNIQUE (root, team, member)
);

CREATE TABLE messages (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    inbox INTEGER NOT NULL REFERENCES inboxes,
    id TEXT NOT NULL,
    fingerprint BLOB NOT NULL,
    seen_at REAL NOT NULL,
    dated REAL NOT NULL,    -- its timestamp, or seen_at if that is missing
    read INTEGER NOT NULL,  -- the flag in the file at the last scan
    consumed_by TEXT,
    gone_at REAL            -- when it was seen to have left the file
);
CREATE INDEX messages_by_id ON messages (id);
CREATE INDEX messages_by_inbox ON messages (inbox, gone_at);
CREATE INDEX flags_owed ON messages (inbox)
    WHERE consumed_by IS NOT NULL AND NOT read AND gone_at IS NULL;

CREATE TABLE entries (
    message INTEGER PRIMARY KEY REFERENCES messages ON DELETE CASCADE,
    source BLOB NOT NULL
);

CREATE TABLE subscriptions (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT UNIQUE,
    action TEXT NOT NULL,
    selection TEXT NOT NULL,  -- JSON: roots, addresses, filters, mark_read and force
    consumer INTEGER NOT NULL,
    started_at REAL NOT NULL,
    cutoff REAL NOT NULL,     -- backlog older than this is not taken
    active INTEGER NOT NULL,  -- 0 once it has been given up; nothing is queued for it then
    owner TEXT NOT NULL,      -- the lock file that its process holds
    pid INTEGER NOT NULL
);

CREATE TABLE deliveries (
    message INTEGER NOT NULL REFERENCES messages ON DELETE CASCADE,
    subscription INTEGER NOT NULL REFERENCES subscriptions ON DELETE CASCADE,
    inbox INTEGER NOT NULL,
    state TEXT NOT NULL DEFAULT 'pending',  -- or running, done, dead, dropped, skipped
    attempts INTEGER NOT NULL DEFAULT 0,
    crashes INTEGER NOT NULL DEFAULT 0,
    claimed INTEGER NOT NULL DEFAULT 0,
    insist INTEGER NOT NULL DEFAULT 0,      -- retried by a person, so a read flag does not stop it
    due_at REAL NOT NULL DEFAULT 0,
    started_at REAL,                        -- of the latest attempt
    duration REAL,                          -- of the one that succeeded
    note TEXT,                              -- why it is held
    fault INTEGER NOT NULL DEFAULT 0,       -- held until a person mends something
    PRIMARY KEY (message, subscription)
) WITHOUT ROWID;
-- Not IN (...), for which SQLite builds a table at every update.
CREATE INDEX deliveries_open ON deliveries (subscription, inbox, message)
    WHERE state != 'done' AND state != 'dropped' AND state != 'skipped';

CREATE TABLE failures (
    message INTEGER NOT NULL,
    subscription INTEGER NOT NULL,
    started_at REAL NOT NULL,
    number INTEGER NOT NULL,
    duration REAL,
    outcome TEXT NOT NULL,
    exit_status INTEGER,
    reason TEXT NOT NULL,
    output TEXT NOT NULL,
    PRIMARY KEY (message, subscription, started_at, number),
    FOREIGN KEY (message, subscription) REFERENCES deliveries ON DELETE CASCADE
) WITHOUT ROWID;

CREATE TABLE questions (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    inbox INTEGER NOT NULL,  -- where the answer will come
    member BLOB NOT NULL,    -- who was asked
    id TEXT NOT NULL,
    own_id TEXT NOT NULL,
    after_seq INTEGER NOT NULL,
    deadline REAL NOT NULL,
    answer INTEGER
);
"""

_VERSION_2 = """
ALTER TABLE inboxes ADD COLUMN checksum TEXT;  -- of the file that `revision` was made from
ALTER TABLE messages ADD COLUMN same_as INTEGER;  -- it was a second copy of that message
ALTER TABLE deliveries ADD COLUMN delay REAL;  -- the length of the wait that ends at due_at
CREATE INDEX deliveries_pending ON deliveries (subscription, inbox, message)
    WHERE state = 'pending';
CREATE INDEX deliveries_held ON deliveries (subscription) WHERE state = 'pending' AND fault;
CREATE INDEX messages_by_date ON messages (inbox, dated, seen_at);
"""

# Item N takes a journal from version N to version N + 1.
MIGRATIONS = (_VERSION_1, _VERSION_2)


def _user_version(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def refuse_if_newer(db: sqlite3.Connection, path: str) -> None:
    if (version := _user_version(db)) > USER_VERSION:
        raise RefusedError(
            f"{path} has schema version {version}, from a newer inboxd; this one"
            f" reads up to {USER_VERSION}: upgrade, or use another --state-dir"
        )


def migrate(db: sqlite3.Connection) -> None:
    """The caller holds `journal.lock`, so no other process migrates meanwhile."""
    version = _user_version(db)
    if version:
        row = db.execute("SELECT value FROM settings WHERE key = 'schema'").fetchone()
        version = row[0] if row else version
    for number, script in enumerate(MIGRATIONS[version:], version + 1):
        db.executescript(
            f"BEGIN IMMEDIATE; {script}; PRAGMA user_version = {USER_VERSION};"
            f" INSERT OR REPLACE INTO settings VALUES ('schema', {number}); COMMIT"
        )
