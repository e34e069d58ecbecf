"""The journal's tables. A change to them is a new item in MIGRATIONS, never an edit."""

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

# Item N takes a journal from version N to version N + 1.
MIGRATIONS = (_VERSION_1,)
