-- The audit log. `number` is a sequence per action; only each action's newest entries are retained.
CREATE TABLE audit (
    id BIGINT PRIMARY KEY,
    action TEXT NOT NULL,
    number BIGINT NOT NULL,
    happened_at BIGINT NOT NULL,
    actor TEXT NOT NULL,
    subject TEXT NOT NULL
);
CREATE UNIQUE INDEX audit_by_action ON audit (action, number);
