-- Timestamps are milliseconds since the Unix epoch.

CREATE TABLE tokens (
    sha256       TEXT PRIMARY KEY,
    name         TEXT NOT NULL UNIQUE,
    role         TEXT NOT NULL,
    repositories TEXT NOT NULL, -- JSON
    created_at   BIGINT NOT NULL,
    expires_at   BIGINT
);

CREATE TABLE runs (
    id         BIGINT PRIMARY KEY,
    repository TEXT NOT NULL,
    path       TEXT NOT NULL,
    number     BIGINT NOT NULL,
    workflow   TEXT NOT NULL,
    title      TEXT NOT NULL,
    event      TEXT NOT NULL,
    git_ref    TEXT NOT NULL,
    git_commit TEXT NOT NULL,
    actor      TEXT NOT NULL,
    -- The process that executes the run: 'serve', or the id of a `gridci run` process.
    owner      TEXT NOT NULL,
    created_at BIGINT NOT NULL
);
CREATE INDEX runs_by_workflow ON runs (repository, path, number);

CREATE TABLE run_specs (
    run     BIGINT PRIMARY KEY,
    spec    TEXT NOT NULL, -- JSON
    -- The encrypted secrets; cleared when the run ends.
    secrets TEXT
);

-- One row for each attempt of each cell. The row with `number` 0 represents the run.
CREATE TABLE cells (
    run          BIGINT NOT NULL,
    number       BIGINT NOT NULL,
    position     TEXT NOT NULL,
    attempt      BIGINT NOT NULL,
    listing      TEXT NOT NULL,
    job_id       TEXT NOT NULL,
    name         TEXT NOT NULL,
    matrix       TEXT NOT NULL, -- JSON
    phase        TEXT NOT NULL,
    conclusion   TEXT,
    reason       TEXT,
    lost         BOOLEAN NOT NULL,
    runner       TEXT,
    current_step TEXT,
    outputs      TEXT NOT NULL, -- JSON
    queued_at    BIGINT,
    started_at   BIGINT,
    finished_at  BIGINT,
    state        TEXT NOT NULL, -- JSON
    PRIMARY KEY (run, number)
);
CREATE INDEX unfinished_runs ON cells (run) WHERE number = 0 AND phase <> 'done';

CREATE TABLE steps (
    run         BIGINT NOT NULL,
    cell        BIGINT NOT NULL,
    number      BIGINT NOT NULL,
    name        TEXT NOT NULL,
    conclusion  TEXT,
    outcome     TEXT,
    exit_code   BIGINT,
    started_at  BIGINT,
    finished_at BIGINT,
    log_offset  BIGINT NOT NULL,
    summary     TEXT NOT NULL,
    PRIMARY KEY (run, cell, number)
);

CREATE TABLE annotations (
    run          BIGINT NOT NULL,
    cell         BIGINT NOT NULL,
    report       BIGINT NOT NULL,
    number       BIGINT NOT NULL,
    level        TEXT NOT NULL,
    message      TEXT NOT NULL,
    title        TEXT,
    file         TEXT,
    start_line   BIGINT,
    end_line     BIGINT,
    start_column BIGINT,
    end_column   BIGINT,
    PRIMARY KEY (run, cell, report, number)
);

CREATE TABLE artifacts (
    id         BIGINT PRIMARY KEY,
    run        BIGINT NOT NULL,
    cell       BIGINT NOT NULL,
    name       TEXT NOT NULL,
    blob       TEXT NOT NULL,
    bytes      BIGINT NOT NULL,
    sha256     TEXT NOT NULL,
    zipped     BOOLEAN NOT NULL,
    -- The row of a deleted artifact is retained, so that its id is never reused.
    deleted    BOOLEAN NOT NULL,
    created_at BIGINT NOT NULL
);
CREATE INDEX artifacts_by_name ON artifacts (run, name);

CREATE TABLE caches (
    id         BIGINT PRIMARY KEY,
    repository TEXT NOT NULL,
    scope      TEXT NOT NULL,
    version    TEXT NOT NULL,
    cache_key  TEXT NOT NULL,
    blob       TEXT NOT NULL,
    bytes      BIGINT NOT NULL,
    sha256     TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    used_at    BIGINT NOT NULL,
    UNIQUE (repository, scope, version, cache_key)
);
