-- The single-job runners that should exist in Slurm or Kubernetes. A row is committed before its
-- runner is requested, and any cluster job that has a launcher's label but no row is removed.
CREATE TABLE launches (
    name       TEXT PRIMARY KEY,
    launcher   TEXT NOT NULL,
    need       TEXT NOT NULL, -- the requirements key of the jobs that the runner serves
    created_at BIGINT NOT NULL,
    runner_id  TEXT,          -- the runner that has used the launch's token
    has_joined BOOLEAN NOT NULL,
    misfit     TEXT           -- the reason that the runner did not match its job
);
