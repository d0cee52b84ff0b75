//! The schema of a workflow file: its keys and the contexts that each may use.

use crate::template::schema::Schema::{
    self, Any, Bool, Condition, Keyword, NonEmpty, Null, Number, OneOf, Sequence, Text,
    WithContexts,
};
use crate::template::schema::{
    LIST, SCALAR, STRING_OR_LIST, TEXT_MAP, define_map, define_open_record, define_record,
};

macro_rules! run_contexts {
    ($($extra:literal),*) => { &["github", "inputs", "vars", $($extra),*] };
}
macro_rules! cell_contexts {
    ($($extra:literal),*) => { run_contexts!("needs", "strategy", "matrix" $(, $extra)*) };
}
macro_rules! runner_contexts {
    ($($extra:literal),*) => { cell_contexts!("steps", "job", "runner", "env" $(, $extra)*) };
}

const RUN_CONTEXTS: &[&str] = run_contexts!();
const CELL_CONTEXTS: &[&str] = cell_contexts!();
const RUNNER_CONTEXTS: &[&str] = runner_contexts!("secrets");
const STEP_CONTEXTS: &[&str] = runner_contexts!("secrets", "hashFiles");

pub(super) const WORKFLOW: Schema = define_record(
    &["on", "jobs"],
    &[
        ("name", Text),
        ("description", Text),
        ("run-name", WithContexts(RUN_CONTEXTS, &Text)),
        ("on", OneOf(&[NonEmpty, LIST, EVENTS])),
        ("permissions", PERMISSIONS),
        ("env", WithContexts(run_contexts!("secrets"), &TEXT_MAP)),
        ("defaults", define_record(&[], &[("run", RUN_DEFAULTS)])),
        ("concurrency", WithContexts(RUN_CONTEXTS, &OneOf(&[Text, CONCURRENCY]))),
        ("jobs", define_map(&OneOf(&[STEPS_JOB, CALL_JOB]))),
    ],
);

const EVENTS: Schema = define_open_record(
    &[
        (
            "schedule",
            Sequence(&define_record(&["cron"], &[("cron", NonEmpty), ("timezone", NonEmpty)])),
        ),
        ("workflow_call", OneOf(&[Null, CALL_INTERFACE])),
        ("workflow_dispatch", OneOf(&[Null, DISPATCH])),
    ],
    &OneOf(&[Null, EVENT_FILTERS]),
);

const PATTERNS: Schema = OneOf(&[Null, STRING_OR_LIST]);

const EVENT_FILTERS: Schema = define_open_record(
    &[
        ("types", PATTERNS),
        ("branches", PATTERNS),
        ("branches-ignore", PATTERNS),
        ("tags", PATTERNS),
        ("tags-ignore", PATTERNS),
        ("paths", PATTERNS),
        ("paths-ignore", PATTERNS),
        ("workflows", PATTERNS),
        ("names", PATTERNS),
        ("versions", PATTERNS),
    ],
    &Any,
);

const DISPATCH: Schema = define_open_record(
    &[("inputs", OneOf(&[Null, define_map(&OneOf(&[Null, DISPATCH_INPUT]))]))],
    &Any,
);

const DISPATCH_INPUT: Schema = define_open_record(
    &[
        ("description", Text),
        ("type", Keyword(&["string", "boolean", "number", "choice", "environment"])),
        ("required", Bool),
        ("default", Text),
        ("options", Sequence(&Text)),
    ],
    &Any,
);

const CALL_INTERFACE: Schema = define_record(
    &[],
    &[
        ("inputs", define_map(&CALL_INPUT)),
        (
            "secrets",
            define_map(&OneOf(&[
                Null,
                define_record(&[], &[("description", Text), ("required", Bool)]),
            ])),
        ),
        (
            "outputs",
            define_map(&define_record(
                &["value"],
                &[("description", Text), ("value", WithContexts(run_contexts!("jobs"), &Text))],
            )),
        ),
    ],
);

const CALL_INPUT: Schema = define_record(
    &["type"],
    &[
        ("description", Text),
        ("type", Keyword(&["string", "boolean", "number"])),
        ("required", Bool),
        ("default", WithContexts(RUN_CONTEXTS, &SCALAR)),
    ],
);

const LEVEL: Schema = Keyword(&["read", "write", "none"]);
const READ_LEVEL: Schema = Keyword(&["read", "none"]);
const WRITE_LEVEL: Schema = Keyword(&["write", "none"]);

pub(super) const PERMISSION_SCOPES: &[(&str, Schema)] = &[
    ("actions", LEVEL),
    ("artifact-metadata", LEVEL),
    ("attestations", LEVEL),
    ("checks", LEVEL),
    ("code-quality", LEVEL),
    ("contents", LEVEL),
    ("copilot-requests", WRITE_LEVEL),
    ("deployments", LEVEL),
    ("discussions", LEVEL),
    ("drives", LEVEL),
    ("id-token", WRITE_LEVEL),
    ("issues", LEVEL),
    ("models", READ_LEVEL),
    ("packages", LEVEL),
    ("pages", LEVEL),
    ("pull-requests", LEVEL),
    ("repository-projects", LEVEL),
    ("security-events", LEVEL),
    ("statuses", LEVEL),
    ("vulnerability-alerts", READ_LEVEL),
];

const PERMISSIONS: Schema =
    OneOf(&[define_record(&[], PERMISSION_SCOPES), Keyword(&["read-all", "write-all"])]);

const RUN_DEFAULTS: Schema =
    define_record(&[], &[("shell", NonEmpty), ("working-directory", NonEmpty)]);

const CONCURRENCY: Schema = define_record(
    &["group"],
    &[("group", NonEmpty), ("cancel-in-progress", Bool), ("queue", Keyword(&["single", "max"]))],
);

const JOB_IF: Schema =
    WithContexts(run_contexts!("needs", "always", "cancelled", "failure", "success"), &Condition);
const JOB_CONCURRENCY: Schema = WithContexts(CELL_CONTEXTS, &OneOf(&[NonEmpty, CONCURRENCY]));
const MATRIX_FILTERS: Schema = Sequence(&define_map(&Any));

const STRATEGY: Schema = WithContexts(
    run_contexts!("needs"),
    &define_record(
        &[],
        &[
            ("fail-fast", Bool),
            ("max-parallel", Number),
            (
                "matrix",
                define_open_record(
                    &[("include", MATRIX_FILTERS), ("exclude", MATRIX_FILTERS)],
                    &Sequence(&Any),
                ),
            ),
        ],
    ),
);

macro_rules! job {
    ($required:literal, $($extra:expr,)*) => {
        define_record(
            &[$required],
            &[
                ("name", WithContexts(CELL_CONTEXTS, &Text)),
                ("needs", STRING_OR_LIST),
                ("if", JOB_IF),
                ("strategy", STRATEGY),
                ("permissions", PERMISSIONS),
                ("concurrency", JOB_CONCURRENCY),
                $($extra),*
            ],
        )
    };
}

const STEPS_JOB: Schema = job!(
    "runs-on",
    ("runs-on", WithContexts(CELL_CONTEXTS, &RUNS_ON)),
    ("timeout-minutes", WithContexts(CELL_CONTEXTS, &Number)),
    ("cancel-timeout-minutes", WithContexts(CELL_CONTEXTS, &Number)),
    ("continue-on-error", WithContexts(CELL_CONTEXTS, &Bool)),
    ("container", WithContexts(CELL_CONTEXTS, &OneOf(&[Text, CONTAINER]))),
    ("services", WithContexts(CELL_CONTEXTS, &define_map(&OneOf(&[Text, SERVICE])))),
    ("env", WithContexts(cell_contexts!("secrets"), &TEXT_MAP)),
    ("environment", WithContexts(CELL_CONTEXTS, &OneOf(&[Text, ENVIRONMENT]))),
    ("outputs", define_map(&WithContexts(RUNNER_CONTEXTS, &Text))),
    (
        "defaults",
        define_record(&[], &[("run", WithContexts(cell_contexts!("env"), &RUN_DEFAULTS))])
    ),
    ("steps", Sequence(&OneOf(&[RUN_STEP, USES_STEP]))),
    ("snapshot", WithContexts(CELL_CONTEXTS, &OneOf(&[NonEmpty, SNAPSHOT]))),
);

const CALL_JOB: Schema = job!(
    "uses",
    ("uses", NonEmpty),
    ("with", define_map(&WithContexts(CELL_CONTEXTS, &SCALAR))),
    (
        "secrets",
        OneOf(&[
            define_map(&WithContexts(cell_contexts!("secrets"), &Text)),
            Keyword(&["inherit"])
        ])
    ),
);

const RUNS_ON: Schema = OneOf(&[
    STRING_OR_LIST,
    define_record(&[], &[("group", NonEmpty), ("labels", STRING_OR_LIST)]),
]);

const ENVIRONMENT: Schema = define_record(
    &["name"],
    &[("name", Text), ("url", WithContexts(runner_contexts!(), &Text)), ("deployment", Bool)],
);

const SNAPSHOT: Schema = define_record(
    &["image-name"],
    &[("image-name", NonEmpty), ("version", NonEmpty), ("if", STEP_IF)],
);

macro_rules! container {
    ($($extra:expr),*) => {
        define_record(
            &[],
            &[
                ("image", Text),
                ("options", Text),
                ("env", define_map(&WithContexts(RUNNER_CONTEXTS, &Text))),
                ("ports", LIST),
                ("volumes", LIST),
                ("credentials", WithContexts(&["secrets", "env"], &CREDENTIALS)),
                $($extra),*
            ],
        )
    };
}

const CREDENTIALS: Schema = define_record(&[], &[("username", NonEmpty), ("password", NonEmpty)]);
const CONTAINER: Schema = container!();
const SERVICE: Schema = container!(("entrypoint", Text), ("command", Text));

const STEP_IF: Schema = WithContexts(
    runner_contexts!("hashFiles", "always", "cancelled", "failure", "success"),
    &Condition,
);

macro_rules! step {
    ($required:literal, $($extra:expr),*) => {
        define_record(
            &[$required],
            &[
                ("name", WithContexts(STEP_CONTEXTS, &Text)),
                ("id", NonEmpty),
                ("if", STEP_IF),
                ("env", WithContexts(STEP_CONTEXTS, &TEXT_MAP)),
                ("continue-on-error", WithContexts(STEP_CONTEXTS, &Bool)),
                ("timeout-minutes", WithContexts(STEP_CONTEXTS, &Number)),
                $($extra),*
            ],
        )
    };
}

const RUN_STEP: Schema = step!(
    "run",
    ("run", WithContexts(STEP_CONTEXTS, &Text)),
    ("shell", NonEmpty),
    ("working-directory", WithContexts(STEP_CONTEXTS, &Text))
);
const USES_STEP: Schema =
    step!("uses", ("uses", NonEmpty), ("with", WithContexts(STEP_CONTEXTS, &TEXT_MAP)));
