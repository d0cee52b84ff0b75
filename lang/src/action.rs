//! Parses an action's `action.yml` manifest.

use crate::diagnostic::{Problem, Problems, sanitize_text};
use crate::template::schema::Schema::{
    self, Any, Bool, NonEmpty, Null, OneOf, Sequence, Text, WithContexts,
};
use crate::template::schema::{TEXT_MAP, define_map, define_open_record, define_record};
use crate::template::{Condition, Template};
use crate::workflow::Step;

macro_rules! action_contexts {
    ($($extra:literal),*) => {
        &["github", "inputs", "strategy", "matrix", "steps", "job", "runner", "env", "hashFiles", $($extra),*]
    };
}

const STEP_CONTEXTS: &[&str] = action_contexts!();
const CONDITION: Schema =
    WithContexts(action_contexts!("always", "cancelled", "failure", "success"), &Schema::Condition);
const INPUT_DEFAULT: Schema =
    WithContexts(&["github", "strategy", "matrix", "job", "runner", "hashFiles"], &Text);

const ACTION: Schema = define_open_record(
    &[
        (
            "inputs",
            OneOf(&[
                Null,
                define_map(&OneOf(&[
                    Null,
                    define_open_record(&[("default", INPUT_DEFAULT)], &Any),
                ])),
            ]),
        ),
        (
            "outputs",
            OneOf(&[
                Null,
                define_map(&OneOf(&[
                    Null,
                    define_open_record(&[("value", WithContexts(STEP_CONTEXTS, &Text))], &Any),
                ])),
            ]),
        ),
        ("runs", RUNS),
    ],
    &Any,
);

const RUNS: Schema = define_record(
    &["using"],
    &[
        ("using", NonEmpty),
        ("pre-if", CONDITION),
        ("post-if", CONDITION),
        ("main", NonEmpty),
        ("pre", NonEmpty),
        ("post", NonEmpty),
        ("image", NonEmpty),
        ("entrypoint", NonEmpty),
        ("pre-entrypoint", NonEmpty),
        ("post-entrypoint", NonEmpty),
        ("args", Sequence(&WithContexts(&["inputs"], &Text))),
        ("env", WithContexts(&["inputs"], &TEXT_MAP)),
        ("steps", Sequence(&OneOf(&[RUN_STEP, USES_STEP]))),
    ],
);

macro_rules! step {
    ($required:expr, $($extra:expr),*) => {
        define_record(
            $required,
            &[
                ("name", WithContexts(STEP_CONTEXTS, &Text)),
                ("id", NonEmpty),
                ("if", CONDITION),
                ("env", WithContexts(STEP_CONTEXTS, &TEXT_MAP)),
                ("continue-on-error", WithContexts(STEP_CONTEXTS, &Bool)),
                $($extra),*
            ],
        )
    };
}

const RUN_STEP: Schema = step!(
    &["run", "shell"],
    ("run", WithContexts(STEP_CONTEXTS, &Text)),
    ("shell", WithContexts(STEP_CONTEXTS, &Text)),
    ("working-directory", WithContexts(STEP_CONTEXTS, &Text))
);
const USES_STEP: Schema =
    step!(&["uses"], ("uses", NonEmpty), ("with", WithContexts(STEP_CONTEXTS, &TEXT_MAP)));

#[derive(Debug)]
pub struct Action {
    pub inputs: Vec<Input>,
    pub pre: Option<Hook>,
    pub post: Option<Hook>,
    pub runs: Runs,
}

#[derive(Debug)]
pub struct Input {
    pub name: String,
    pub default: Template,
    pub deprecation_message: Option<String>,
}

/// A script or entry point that runs before or after the job's steps.
#[derive(Debug)]
pub struct Hook {
    pub entrypoint: String,
    pub condition: Condition,
}

/// The `runs` section of a manifest, which specifies how the action executes.
#[derive(Debug)]
pub enum Runs {
    Node { major_version: u32, main: String },
    Docker { image: String, entrypoint: Option<String>, args: Template, env: Template },
    Composite { steps: Vec<Step>, outputs: Vec<(String, Template)> },
}

impl Action {
    pub fn parse(source: &str) -> Result<Self, Problem> {
        let mut problems = Problems::default();
        let root = Template::read(source, &ACTION, &mut problems);
        let runs = root.get_or_absent("runs");
        let steps = Step::read_all(runs.get("steps"), &mut problems);
        problems.into_result(())?;

        let missing_key_error = |key: &str| {
            Problem::error(runs.position, format!("the required key 'runs.{key}' is missing"))
        };
        let get_required = |key: &str| runs.get_string(key).ok_or_else(|| missing_key_error(key));
        let using = get_required("using")?.to_lowercase();
        let kind = match (
            &*using,
            using.strip_prefix("node").and_then(|major_version| major_version.parse().ok()),
        ) {
            (_, Some(major_version)) => Runs::Node { major_version, main: get_required("main")? },
            ("docker", _) => Runs::Docker {
                image: get_required("image")?,
                entrypoint: runs.get_string("entrypoint"),
                args: runs.get_or_absent("args"),
                env: runs.get_or_absent("env"),
            },
            ("composite", _) => {
                runs.get("steps").ok_or_else(|| missing_key_error("steps"))?;
                let outputs = root.get_or_absent("outputs");
                let outputs = outputs
                    .entries()
                    .map(|(name, _, output)| (name.to_owned(), output.get_or_absent("value")));
                Runs::Composite { steps, outputs: outputs.collect() }
            }
            _ => {
                let message = format!(
                    "'using' is '{}'; expected composite, docker or a Node version such as node24",
                    sanitize_text(&using)
                );
                return Err(Problem::error(runs.position, message));
            }
        };
        let parse_hook = |stage: &str| {
            let entrypoint = runs
                .get_string(stage)
                .or_else(|| runs.get_string(&format!("{stage}-entrypoint")))?;
            let condition = runs
                .get(&format!("{stage}-if"))
                .map_or_else(Condition::always, |node| Condition::new(Some(node)));
            Some(Hook { entrypoint, condition })
        };
        let parse_input = |(name, _, node): (&str, _, &Template)| Input {
            name: name.to_owned(),
            default: node.get_or_absent("default"),
            deprecation_message: node.get_string("deprecationMessage"),
        };
        let inputs = root.get_or_absent("inputs").entries().map(parse_input).collect();
        Ok(Self { inputs, pre: parse_hook("pre"), post: parse_hook("post"), runs: kind })
    }

    /// Creates an action without a manifest. `image` is `docker://IMAGE` or the name of a
    /// Dockerfile.
    pub fn from_image(image: &str) -> Self {
        let (args, env) = (Template::absent(), Template::absent());
        let runs = Runs::Docker { image: image.to_owned(), entrypoint: None, args, env };
        Self { inputs: Vec::new(), pre: None, post: None, runs }
    }
}
