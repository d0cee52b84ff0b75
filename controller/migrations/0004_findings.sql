-- The branch whose runs are the baseline for this run; NULL if the run is on that branch.
ALTER TABLE runs ADD COLUMN base_ref TEXT;
-- True if the run used a commit from GitHub, and not a snapshot of a working tree.
ALTER TABLE runs ADD COLUMN is_published BOOLEAN NOT NULL DEFAULT FALSE;
CREATE INDEX runs_by_ref ON runs (repository, path, git_ref, id);
CREATE INDEX runs_by_commit ON runs (git_commit);

-- The findings from an attempt's log and test reports, if any. The last three columns are JSON.
CREATE TABLE findings (
    run          BIGINT NOT NULL,
    cell         BIGINT NOT NULL,
    findings     TEXT NOT NULL,
    -- `warning_keys` and `tests` are used only to compare later jobs with this job.
    warning_keys TEXT NOT NULL,
    tests        TEXT NOT NULL,
    PRIMARY KEY (run, cell)
);
