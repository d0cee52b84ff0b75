-- Deployment metadata: the id, the key check value, the leader's epoch and the shared certificate.
CREATE TABLE site (
    name  TEXT PRIMARY KEY,
    value TEXT NOT NULL
);

-- The number of GPUs allocated to the cell's lease.
ALTER TABLE cells ADD COLUMN gpus BIGINT NOT NULL DEFAULT 0;
-- The expiry time, computed from the `retention-days` input.
ALTER TABLE artifacts ADD COLUMN expires_at BIGINT;

-- The runs whose logs retention has removed.
CREATE TABLE expired_logs (
    run        BIGINT PRIMARY KEY,
    expired_at BIGINT NOT NULL
);
