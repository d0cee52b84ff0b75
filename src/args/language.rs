//! Arguments of `check` and `eval`.

use std::path::PathBuf;

use clap::Args;

#[derive(Args)]
pub struct CheckArgs {
    /// Workflow files, directories of workflow files, or a gridci.yml
    #[arg(required = true, value_name = "FILE")]
    pub files: Vec<PathBuf>,
    /// Print the errors and warnings as JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct EvalArgs {
    /// A file with a JSON object that maps context names, such as github, to their values
    #[arg(long, value_name = "FILE")]
    pub context: Option<PathBuf>,
    /// The expression, without ${{ }}. Use "-" to read it from standard input
    #[arg(value_name = "EXPR")]
    pub expression: String,
}
