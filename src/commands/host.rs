//! The `gpus` and `doctor` commands, and the conversion of runner flags into daemon options.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use gridci_proto::Gpu;
use gridci_runner::{Check, CheckStatus, Credential, Daemon, Inventory, Options, RunnerAuth};
use gridci_transport::Address;
use itertools::Itertools;
use serde_json::json;

use crate::args::{CapacityArgs, DoctorArgs, GpusArgs, HostArgs};
use crate::input::{read_config, read_text};
use crate::output::{print_json, print_stderr, print_table, to_exit_code};

pub fn list_gpus(args: &GpusArgs) -> Result<ExitCode> {
    let Inventory { gpus, problems, .. } = Inventory::discover(args.sysfs.as_deref())?;
    problems.iter().for_each(|problem| print_stderr(format!("warning: {problem}")));
    if args.json {
        print_json(&gpus)?;
    } else if gpus.is_empty() {
        print_stderr(
            "No GPU is available to this process. A runner on this host accepts only jobs that request no GPU.",
        );
    } else {
        let to_row = |(index, gpu): (usize, &Gpu)| {
            let links = gpus.iter().positions(|peer| gpu.links.contains(&peer.id)).join(",");
            let [model, arch, cuda] = [&gpu.model, &gpu.arch, &gpu.cuda]
                .map(|attribute| attribute.clone().unwrap_or_default());
            let memory =
                gpu.memory_mib.map(|size_mib| format!("{size_mib} MiB")).unwrap_or_default();
            [
                index.to_string(),
                gpu.id.clone(),
                gpu.vendor.clone(),
                model,
                arch,
                memory,
                cuda,
                links,
            ]
        };
        print_table(
            [">#", "ID", "VENDOR", "MODEL", "ARCH", ">MEMORY", "CUDA", "LINKED TO"],
            gpus.iter().enumerate().map(to_row),
        )?;
    }
    Ok(ExitCode::SUCCESS)
}

pub async fn run_doctor(mut args: DoctorArgs) -> Result<ExitCode> {
    let host = &mut args.host;
    host.apply_service_defaults();
    let config: gridci_runner::Config = read_config(host.capacity.config.as_ref())?;
    config.validate()?;
    let controller = host.resolve_auth().map(|(address, auth)| (address, auth.token().to_owned()));
    let checks = gridci_runner::diagnose_host(
        &config,
        host.capacity.load_inventory(),
        &host.data.resolve_path()?,
        controller,
    )
    .await;
    let format_status = |check: &Check| match check.status {
        CheckStatus::Ok => "ok",
        CheckStatus::Warning => "warning",
        CheckStatus::Failure => "failure",
    };
    if args.json {
        let to_json = |check: &Check| json!({ "check": check.name, "result": format_status(check), "detail": check.detail });
        print_json(&checks.iter().map(to_json).collect_vec())?;
    } else {
        let to_row =
            |check: &Check| [check.name.into(), format_status(check).into(), check.detail.clone()];
        print_table(["CHECK", "RESULT", "DETAIL"], checks.iter().map(to_row))?;
    }
    Ok(to_exit_code(checks.iter().all(|check| check.status != CheckStatus::Failure)))
}

impl HostArgs {
    pub fn resolve_name(&self) -> String {
        self.name
            .clone()
            .unwrap_or_else(|| rustix::system::uname().nodename().to_string_lossy().into_owned())
    }

    pub fn resolve_home(&self) -> Result<PathBuf> {
        Ok(self.data.resolve_path()?.join("runners").join(self.resolve_name()))
    }

    /// Returns the controller's address and the token to authenticate with. A host that has joined
    /// reads both from its stored credential.
    fn resolve_auth(&self) -> Result<(Address, RunnerAuth)> {
        let connection = &self.connection;
        let stored_credential = Credential::read(&self.resolve_home()?)?;
        let url = stored_credential
            .as_ref()
            .filter(|_| connection.url.is_none())
            .map_or(connection.url(), |stored_credential| &stored_credential.url)
            .to_owned();
        let auth = match (stored_credential, connection.token()) {
            (Some(stored_credential), Ok(token)) if stored_credential.is_superseded_by(token) => {
                RunnerAuth::RunnerToken(token.to_owned())
            }
            (Some(stored_credential), _) => RunnerAuth::Credential(stored_credential.token),
            (None, token) => RunnerAuth::RunnerToken(
                token.context("this host has not joined a controller")?.to_owned(),
            ),
        };
        Ok((Address::from_urls(&url, connection.ca.as_ref(), auth.token())?, auth))
    }

    pub fn open_daemon(&self, is_ephemeral: bool) -> Result<Daemon> {
        let (address, auth) = self.resolve_auth()?;
        let (config, inventory) =
            (read_config(self.capacity.config.as_ref())?, self.capacity.load_inventory()?);
        Daemon::open(Options {
            address,
            auth,
            name: self.resolve_name(),
            labels: self.capacity.resolve_labels(),
            slots: self.capacity.resolve_slot_count(&inventory),
            inventory,
            is_ephemeral,
            is_trusted_only: self.trusted_only,
            cache: self.data.create_if_missing()?.join("cache"),
            home: self.resolve_home()?,
            config,
            local_options: None,
        })
    }
}

impl CapacityArgs {
    pub fn load_inventory(&self) -> Result<Inventory> {
        match &self.gpus {
            Some(path) => {
                Inventory::from_json(&read_text(path)?).with_context(|| path.display().to_string())
            }
            None => Ok(Inventory::discover(None)?),
        }
    }

    pub fn resolve_slot_count(&self, inventory: &Inventory) -> u32 {
        let core_count = std::thread::available_parallelism().map_or(1, usize::from);
        self.slots.unwrap_or(core_count.max(inventory.gpus.len()) as u32)
    }

    /// Returns the three default labels that every runner has, as on GitHub, followed by the
    /// `--label` values.
    pub fn resolve_labels(&self) -> Vec<String> {
        let default_labels =
            ["self-hosted", "linux", if cfg!(target_arch = "aarch64") { "arm64" } else { "x64" }];
        let custom_labels =
            self.label.iter().map(|label| label.trim()).filter(|label| !label.is_empty());
        default_labels.into_iter().chain(custom_labels).map(str::to_lowercase).unique().collect()
    }
}
