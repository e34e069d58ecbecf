"""The journal's tables. A change to them is a new item in MIGRATIONS, never an edit.

`user_version` is the number of migrations that have run. A release refuses a journal that is ahead
of it, and no journal is migrated while another process has it open.
"""

import time
from collections.abc import Callable, Sequence

from inboxd.journal import locks, rows
from inboxd.journal.closing import close_requests, links_of
from inboxd.journal.rows import Database, Links
from inboxd.values.errors import RefusedError
from inboxd.values.steering import timing_of

_OTHERS_LEAVE_WITHIN = 3.0  # a short command of an older release may be at work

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

-- What links a message to others: rows.Links.
ALTER TABLE messages ADD COLUMN role INTEGER;
ALTER TABLE messages ADD COLUMN own_id TEXT;
ALTER TABLE messages ADD COLUMN thread TEXT;
ALTER TABLE messages ADD COLUMN answers TEXT;
ALTER TABLE messages ADD COLUMN request TEXT;
ALTER TABLE messages ADD COLUMN closed_by INTEGER;  -- the message that answered this request
ALTER TABLE messages ADD COLUMN kept_for TEXT;      -- the lock file of the asker that it answers
CREATE INDEX messages_unlinked ON messages (seq) WHERE role IS NULL;
CREATE INDEX messages_requests ON messages (closed_by) WHERE role = 1;
CREATE INDEX messages_by_own_id ON messages (own_id) WHERE own_id IS NOT NULL;
CREATE INDEX messages_by_thread ON messages (thread) WHERE thread IS NOT NULL;
CREATE INDEX messages_by_answers ON messages (answers) WHERE answers IS NOT NULL;
CREATE INDEX messages_by_request ON messages (request) WHERE request IS NOT NULL;

ALTER TABLE questions ADD COLUMN request TEXT;
ALTER TABLE questions ADD COLUMN owner TEXT;
CREATE INDEX questions_open ON questions (inbox) WHERE answer IS NULL;
CREATE INDEX questions_by_answer ON questions (answer);

-- The answers that the `reply` option has sent, or was about to.
CREATE TABLE answers (
    message INTEGER NOT NULL REFERENCES messages ON DELETE CASCADE,
    answerer TEXT NOT NULL,
    msg_id TEXT NOT NULL,
    is_sent INTEGER NOT NULL,
    PRIMARY KEY (message, answerer)
) WITHOUT ROWID;

CREATE TABLE activity (inbox BLOB PRIMARY KEY, at REAL NOT NULL) WITHOUT ROWID;
"""

_VERSION_3 = """
ALTER TABLE subscriptions ADD COLUMN busy_since REAL;  -- as its listener says; 0 if it is idle

-- What an Importer has added: store/imports.py.
CREATE TABLE imports (key BLOB PRIMARY KEY, staging TEXT NOT NULL, at REAL NOT NULL) WITHOUT ROWID;
CREATE INDEX imports_by_age ON imports (at);
"""

_VERSION_4 = """
ALTER TABLE deliveries ADD COLUMN rank INTEGER NOT NULL DEFAULT 0;  -- rows.QueueKey
CREATE INDEX deliveries_ranked ON deliveries (subscription, inbox, rank, message)
    WHERE state = 'pending' AND rank < 0;
ALTER TABLE deliveries ADD COLUMN unseen_at REAL;  -- rows.WAS_HAD
CREATE INDEX deliveries_noted ON deliveries (note) WHERE note IS NOT NULL;

-- How its sender steers a message: store/timetable.py and store/revoking.py.
ALTER TABLE messages ADD COLUMN rank INTEGER NOT NULL DEFAULT 0;
ALTER TABLE messages ADD COLUMN not_before REAL;  -- emptied when that time has come
ALTER TABLE messages ADD COLUMN expires_at REAL;  -- and so is this
ALTER TABLE messages ADD COLUMN revoked TEXT;     -- rows.Revoked
ALTER TABLE messages ADD COLUMN had_by TEXT;      -- a consumer that has been forgotten since
CREATE INDEX messages_later ON messages (not_before) WHERE not_before IS NOT NULL;
CREATE INDEX messages_expiring ON messages (expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX messages_urgent ON messages (inbox, gone_at) WHERE rank < 0;
CREATE TRIGGER remember_who_had BEFORE DELETE ON subscriptions WHEN old.consumer BEGIN
    UPDATE messages SET had_by = coalesce(old.name, old.action) WHERE seq IN (
        SELECT message FROM deliveries
        WHERE subscription = old.id AND state != 'done' AND started_at IS NOT unseen_at
    );
END;

-- A handler's answer that the `reply` option could not send yet.
CREATE TABLE kept_answers (
    message INTEGER NOT NULL REFERENCES messages ON DELETE CASCADE,
    answerer TEXT NOT NULL,
    text BLOB NOT NULL,
    PRIMARY KEY (message, answerer)
);

CREATE INDEX questions_by_id ON questions (id) WHERE answer IS NULL;
CREATE INDEX questions_by_own_id ON questions (own_id) WHERE answer IS NULL;
CREATE INDEX questions_by_request ON questions (request) WHERE answer IS NULL;
"""

_VERSION_5 = """
DROP TABLE questions;
UPDATE subscriptions SET action = 'session' WHERE action = 'listen' AND name GLOB 'launch:*';
DROP INDEX messages_unlinked;
DELETE FROM settings WHERE key = 'schema';
UPDATE messages SET kept_for = NULL WHERE kept_for NOT NULL;  -- from now on, an asker's question
CREATE TABLE askers (
    question TEXT PRIMARY KEY,  -- its own id
    inbox INTEGER NOT NULL,     -- where the answer will come
    after_seq INTEGER NOT NULL,
    owner TEXT NOT NULL,        -- the lock file that its process holds
    is_answered INTEGER NOT NULL
) WITHOUT ROWID;
-- One answer to a batch names each question in it.
CREATE TABLE also_answers (
    request TEXT NOT NULL,      -- its own id
    message INTEGER NOT NULL REFERENCES messages ON DELETE CASCADE ON UPDATE CASCADE,
    PRIMARY KEY (request, message)
) WITHOUT ROWID;
CREATE INDEX also_answers_by_message ON also_answers (message);
"""

_VERSION_6 = """
ALTER TABLE messages ADD COLUMN task INTEGER NOT NULL DEFAULT 0;  -- rows.TaskMark
CREATE INDEX messages_handled ON messages (seq) WHERE task = 2;
"""


def _link_messages(db: Database) -> None:
    """Release 0.1 recorded no threads, and no states of requests."""
    columns, linked = ", ".join(f"{name} = ?" for name in Links._fields), []
    for message in list(rows.messages(db, "m.role IS NULL")):
        linked.append((message.seq, links := links_of(rows.event_of(db, message))))
        db.execute(f"UPDATE messages SET {columns} WHERE seq = ?", (*links, message.seq))
    close_requests(db, linked)


def _keep_times(db: Database) -> None:
    """Releases 0.1 and 0.2 queued later mail at once, and recorded no expiry."""
    unbegun = rows.messages(
        db,
        "NOT m.read AND m.consumed_by IS NULL AND NOT EXISTS (SELECT 1 FROM deliveries d"
        f" WHERE d.message = m.seq AND (d.state != 'pending' OR {rows.WAS_HAD}))",
    )
    for message in list(unbegun):
        timing = timing_of(rows.event_of(db, message))
        if timing.is_early(time.time()):
            db.execute("DELETE FROM deliveries WHERE message = ?", (message.seq,))
            db.execute("UPDATE messages SET not_before = ? WHERE seq = ?", (timing[0], message.seq))
        if timing.expires_at:
            db.execute("UPDATE messages SET expires_at = ? WHERE seq = ?", (timing[1], message.seq))


# Item N takes a journal from version N to version N + 1: a script, and then any conversions.
MIGRATIONS: Sequence[tuple[str, Sequence[Callable[[Database], None]]]] = (
    (_VERSION_1, ()),
    (_VERSION_2, ()),
    (_VERSION_3, ()),
    (_VERSION_4, ()),
    (_VERSION_5, (_link_messages, _keep_times)),
    (_VERSION_6, ()),
)


def version_of(db: Database, path: str) -> int:
    """Raises RefusedError if it is ahead of this release."""
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version > len(MIGRATIONS):
        raise RefusedError(
            f"{path} has schema version {version}, from a newer inboxd; this one"
            f" reads up to {len(MIGRATIONS)}: upgrade, or use another --state-dir"
        )
    if version == 1:  # up to release 0.3 it stayed at 1, and a row had the number
        row = db.execute("SELECT value FROM settings WHERE key = 'schema'").fetchone()
        version = row[0] if row else version
    return int(version)


def migrate(db: Database, path: str) -> None:
    """The caller holds `journal.lock`, so no other process opens the journal meanwhile."""
    if (version := version_of(db, path)) == len(MIGRATIONS):
        return
    deadline = time.monotonic() + _OTHERS_LEAVE_WITHIN
    while version and (pid := locks.other_user_of(path)) is not None:
        if time.monotonic() > deadline:
            raise RefusedError(
                f"{f'process {pid}' if pid else 'a process in another container'}, of an older"
                f" inboxd, has {path} open; stop it and any others, and try again"
            )
        time.sleep(0.02)
    # One transaction, so that a failure leaves the journal as its own release can read it.
    db.executescript(";".join(["BEGIN IMMEDIATE", *(each for each, _ in MIGRATIONS[version:])]))
    for convert in (each for _, conversions in MIGRATIONS[version:] for each in conversions):
        convert(db)
    db.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
    db.commit()
