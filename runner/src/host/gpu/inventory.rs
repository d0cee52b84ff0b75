//! The list of GPUs that a runner offers, discovered from the drivers or parsed from a file.

use std::path::{Path, PathBuf};
use std::time::Duration;

use gridci_lang::request::{MAX_GPUS, Version};
use gridci_proto::Gpu;
use itertools::Itertools;

use super::{amd, inherited, nvidia};

/// Limits discovery, because a driver can hang on a faulty GPU.
const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_ID_BYTES: usize = 100;

/// The GPUs that a runner offers.
#[derive(Default)]
pub struct Inventory {
    pub gpus: Vec<Gpu>,
    /// The errors that excluded GPUs from `gpus`. Exclusion by an inherited visibility variable is
    /// not an error.
    pub problems: Vec<String>,
    /// False if the operator listed the GPUs in a file. The driver is then not queried for their
    /// health.
    pub is_discovered: bool,
}

/// The reason why no [`Inventory`] could be built. `number` is a GPU's 1-based index in the list.
#[derive(Debug, thiserror::Error)]
pub enum InventoryError {
    #[error("{} is not a KFD topology: it has no directory 'nodes'", .0.display())]
    InvalidTopology(PathBuf),
    #[error("the GPU driver did not respond within {}s", DISCOVERY_TIMEOUT.as_secs())]
    DriverTimeout,
    #[error(r#"expected a list such as [{{"vendor": "nvidia", "id": "GPU-1"}}]: {0}"#)]
    InvalidJson(serde_json::Error),
    #[error("a runner is limited to {MAX_GPUS} GPUs")]
    TooManyGpus,
    #[error("the vendor of GPU {number} must be nvidia or amd")]
    InvalidVendor { number: usize },
    #[error(
        "GPU {number} needs an id of up to {MAX_ID_BYTES} characters, without spaces, commas or quotes"
    )]
    InvalidId { number: usize },
    #[error("the `cuda` field of GPU {number} must be a version such as 12.4")]
    InvalidCudaVersion { number: usize },
    #[error("the device file {file} of GPU {number} does not exist")]
    MissingDeviceFile { number: usize, file: String },
    #[error("two GPUs have the id {0}")]
    DuplicateId(String),
}

impl Inventory {
    /// Discovers the GPUs that this process may use. If `topology` names a KFD topology directory,
    /// only its GPUs are returned.
    pub fn discover(topology: Option<&Path>) -> Result<Self, InventoryError> {
        if let Some(directory) = topology.filter(|directory| !directory.join("nodes").is_dir()) {
            return Err(InventoryError::InvalidTopology(directory.to_owned()));
        }
        let (sender, receiver) = std::sync::mpsc::channel();
        let topology = topology.map(Path::to_owned);
        std::thread::spawn(move || sender.send(Self::query_drivers(topology.as_deref())));
        receiver.recv_timeout(DISCOVERY_TIMEOUT).map_err(|_| InventoryError::DriverTimeout)
    }

    fn query_drivers(topology: Option<&Path>) -> Self {
        let mut problems = Vec::new();
        let get_variable = |name: &str| std::env::var(name).ok();
        let nvidia_gpus =
            if topology.is_none() { nvidia::discover_gpus(&mut problems) } else { Vec::new() };
        let amd_gpus = amd::discover_gpus(topology, &mut problems);
        let mut gpus = [&nvidia_gpus[..], &amd_gpus].concat();
        let visible_ids = inherited::filter_nvidia_gpus(nvidia_gpus, get_variable)
            .into_iter()
            .chain(inherited::filter_amd_gpus(amd_gpus, get_variable))
            .map(|gpu| gpu.id)
            .collect_vec();
        gpus.retain(|gpu| visible_ids.contains(&gpu.id));
        gpus.iter_mut().for_each(|gpu| gpu.links.retain(|peer| visible_ids.contains(peer)));
        Self { gpus, problems, is_discovered: true }
    }

    /// Parses an inventory in the format that `gridci gpus --json` prints.
    pub fn from_json(json: &str) -> Result<Self, InventoryError> {
        let mut gpus: Vec<Gpu> = serde_json::from_str(json).map_err(InventoryError::InvalidJson)?;
        if gpus.len() > MAX_GPUS as usize {
            return Err(InventoryError::TooManyGpus);
        }
        for (number, gpu) in (1..).zip(&mut gpus) {
            gpu.vendor = gpu.vendor.trim().to_lowercase();
            gpu.arch = gpu.arch.take().map(|arch| arch.trim().to_lowercase());
            validate_gpu(gpu, number)?;
        }
        if let Some(id) = gpus.iter().map(|gpu| &gpu.id).duplicates().next() {
            return Err(InventoryError::DuplicateId(id.clone()));
        }
        Ok(Self { gpus, ..Self::default() })
    }
}

fn validate_gpu(gpu: &Gpu, number: usize) -> Result<(), InventoryError> {
    if ![Gpu::NVIDIA, Gpu::AMD].contains(&&*gpu.vendor) {
        return Err(InventoryError::InvalidVendor { number });
    }
    let is_valid_character = |c: char| c.is_ascii_graphic() && !",\"".contains(c);
    if !(1..=MAX_ID_BYTES).contains(&gpu.id.len()) || !gpu.id.chars().all(is_valid_character) {
        return Err(InventoryError::InvalidId { number });
    }
    if gpu.cuda.as_deref().is_some_and(|cuda| Version::parse(cuda).is_none()) {
        return Err(InventoryError::InvalidCudaVersion { number });
    }
    match gpu.devices.iter().find(|file| !file.starts_with('/') || !Path::new(file).exists()) {
        Some(file) => Err(InventoryError::MissingDeviceFile { number, file: file.clone() }),
        None => Ok(()),
    }
}
