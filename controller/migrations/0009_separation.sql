-- The run came from `gridci submit` or `gridci run`, and not from GitHub or an import.
ALTER TABLE runs ADD COLUMN is_submitted BOOLEAN NOT NULL DEFAULT FALSE;
UPDATE runs SET is_submitted = TRUE WHERE NOT is_published AND owner <> 'import';
-- The run was limited with `--job` or `--matrix`.
ALTER TABLE runs ADD COLUMN is_partial BOOLEAN NOT NULL DEFAULT FALSE;
UPDATE runs SET is_partial = TRUE WHERE is_submitted AND EXISTS (
    SELECT 1 FROM run_specs WHERE run = runs.id
    AND spec NOT LIKE '%"selection":{"jobs":[],"matrix":[]},"from_fork":%'
);
-- The row of a deleted run is retained, so that its id and its number are never reused.
ALTER TABLE runs ADD COLUMN is_deleted BOOLEAN NOT NULL DEFAULT FALSE;
-- The run's commits are 'stored', 'expired' and awaiting garbage collection, or 'removed'.
ALTER TABLE runs ADD COLUMN source_state TEXT NOT NULL DEFAULT 'stored';

-- A user has deleted the logs of the run's cells up to the number `last_cell`.
CREATE TABLE deleted_logs (
    run        BIGINT PRIMARY KEY,
    last_cell  BIGINT NOT NULL,
    deleted_at BIGINT NOT NULL
);

-- `cell` has overwritten or deleted other cells' artifacts called `name`, with ids up to
-- `last_artifact`. They are visible again once a later attempt supersedes `cell`.
CREATE TABLE artifact_removals (
    run           BIGINT NOT NULL,
    name          TEXT NOT NULL,
    cell          BIGINT NOT NULL,
    last_artifact BIGINT NOT NULL,
    PRIMARY KEY (run, name, cell)
);

-- Set for a key that contains a secret. `cache_key` is then a comma and the key's HMAC.
ALTER TABLE caches ADD COLUMN sealed_key TEXT;
ALTER TABLE caches ADD COLUMN masked_key TEXT;

-- The display name of each enrolled host.
CREATE TABLE runner_names (
    runner_id       TEXT PRIMARY KEY,
    name            TEXT NOT NULL UNIQUE,
    disconnected_at BIGINT NOT NULL
);

-- The hosts whose credentials `gridci token revoke` has deleted, until the controller ends their leases.
CREATE TABLE revoked_runners (
    runner_id TEXT PRIMARY KEY
);

-- The browser sessions that have not signed out, by the SHA-256 of their cookie.
CREATE TABLE sessions (
    sha256     TEXT PRIMARY KEY,
    expires_at BIGINT NOT NULL
);
