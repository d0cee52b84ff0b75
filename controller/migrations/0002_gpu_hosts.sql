-- For a host credential: the runner id, and the SHA-256 of the token with which the host enrolled.
ALTER TABLE tokens ADD COLUMN runner_id TEXT;
ALTER TABLE tokens ADD COLUMN parent TEXT;
CREATE INDEX tokens_by_runner ON tokens (runner_id);

-- The runners that are drained or quarantined, or that have a quarantined GPU.
CREATE TABLE runners (
    id       TEXT PRIMARY KEY,
    name     TEXT NOT NULL,
    standing TEXT NOT NULL -- JSON
);

CREATE TABLE usage (
    run   BIGINT NOT NULL,
    cell  BIGINT NOT NULL,
    usage TEXT NOT NULL, -- JSON
    PRIMARY KEY (run, cell)
);
