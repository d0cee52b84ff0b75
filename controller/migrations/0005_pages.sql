-- True if the run was imported with durations only, so its cells' timestamps are not meaningful.
ALTER TABLE runs ADD COLUMN is_untimed BOOLEAN NOT NULL DEFAULT FALSE;
-- For an artifact that is a web site, the path of its index page.
ALTER TABLE artifacts ADD COLUMN preview TEXT;
-- For the session of a user who signed in with GitHub, that user as JSON.
ALTER TABLE tokens ADD COLUMN github_user TEXT;
CREATE INDEX cells_by_end ON cells (finished_at) WHERE finished_at IS NOT NULL AND runner IS NOT NULL;
