-- Repository names in these tables are in lower case.

CREATE TABLE secrets (
    scope       TEXT NOT NULL, -- owner, or owner/name
    environment TEXT NOT NULL, -- empty if not specific to an environment
    is_variable BOOLEAN NOT NULL,
    name        TEXT NOT NULL,
    sealed      TEXT NOT NULL,
    updated_at  BIGINT NOT NULL,
    PRIMARY KEY (scope, environment, is_variable, name)
);

-- The encrypted GitHub credentials, and the cursors of polling and of each schedule.
CREATE TABLE github_state (
    name  TEXT PRIMARY KEY,
    value TEXT NOT NULL
);

CREATE TABLE deliveries (
    id          BIGINT PRIMARY KEY,
    guid        TEXT NOT NULL UNIQUE,
    repository  TEXT NOT NULL,
    event       TEXT NOT NULL,
    payload     TEXT,   -- JSON; NULL once the delivery is handled
    received_at BIGINT NOT NULL,
    due_at      BIGINT, -- NULL once the delivery is handled, and while it awaits approval
    failures    BIGINT NOT NULL,
    awaits      TEXT    -- the fork commit that requires approval
);
CREATE INDEX due_deliveries ON deliveries (due_at) WHERE due_at IS NOT NULL;

-- Each observed state of a ref or a pull request. The row with the highest `serial` is the latest.
CREATE TABLE sightings (
    repository TEXT NOT NULL,
    subject    TEXT NOT NULL,
    value      TEXT NOT NULL,
    serial     BIGINT NOT NULL,
    PRIMARY KEY (repository, subject, value)
);

CREATE TABLE approvals (
    repository  TEXT NOT NULL,
    sha         TEXT NOT NULL,
    actor       TEXT NOT NULL,
    approved_at BIGINT NOT NULL,
    PRIMARY KEY (repository, sha)
);

-- The result of one event for one workflow: a run, or a check that reports why no run started.
CREATE TABLE triggers (
    id         BIGINT PRIMARY KEY,
    repository TEXT NOT NULL,
    occasion   TEXT NOT NULL,
    name       TEXT NOT NULL, -- the name of the summary check run
    sha        TEXT NOT NULL,
    run        BIGINT,
    details    TEXT NOT NULL, -- JSON
    opened_at  BIGINT NOT NULL,
    is_open    BOOLEAN NOT NULL, -- the final state may not have been sent to GitHub yet
    UNIQUE (repository, occasion, name)
);
CREATE INDEX triggers_by_commit ON triggers (repository, sha);
CREATE INDEX triggers_by_run ON triggers (run);
CREATE INDEX open_triggers ON triggers (id) WHERE is_open;

-- The state of each check run that was last sent to GitHub.
CREATE TABLE checks (
    trigger_id BIGINT NOT NULL,
    slot       TEXT NOT NULL,
    name       TEXT NOT NULL,
    record     TEXT NOT NULL, -- JSON
    PRIMARY KEY (trigger_id, slot)
);

-- The GitHub API writes of the last hour, so that rate limiting persists across restarts.
CREATE TABLE github_writes (
    account    BIGINT NOT NULL,
    written_at BIGINT NOT NULL
);

-- The GitHub tokens issued to jobs. A row is deleted when its token is revoked.
CREATE TABLE job_tokens (
    run        BIGINT NOT NULL,
    cell       BIGINT NOT NULL,
    sealed     TEXT PRIMARY KEY,
    expires_at BIGINT NOT NULL
);
