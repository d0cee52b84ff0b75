//! The controller plans runs, leases their jobs to runners and stores the results.
//!
//! Each module imports only the modules below it in this table. See `docs/architecture.md` for an
//! overview.
//!
//! | Module | Responsibility |
//! |---|---|
//! | `server` | Configuration, wiring, the listener, TLS and request limits |
//! | `api` | The gRPC services, the web pages and the HTTP API |
//! | `runs` | Submission, commands, runner sessions, job data and the engine's driver |
//! | `github` | Converts GitHub events to runs, and runs to check runs |
//! | `launchers` | Starts runners on Slurm and Kubernetes |
//! | `auth` | Tokens, roles and permissions |
//! | `metrics` | Prometheus metrics |
//! | `storage` | The database, blobs, backups and retention |

mod api;
mod auth;
mod github;
mod launchers;
mod metrics;
mod runs;
mod server;
mod storage;

pub use api::web::{Access, ROUTES, Route, render_timing_page, serve_app_setup};
pub use auth::{Principal, Role, create_token, list_tokens, revoke_token};
pub use github::{AppSetup, GitHubConnection, ImportedJob, read_actions_run, store_token};
pub use runs::{find_last_scenario, import_run, load_scenario, save_simulation};
pub use server::{Config, Listener, Server, Service};
pub use storage::backup::{
    CopySummary, create_backup, move_storage, remove_incomplete_backups, restore_backup,
};
pub use storage::db::audit::{AuditEntry, AuditQuery};
pub use storage::{Storage, list_audit_entries};
