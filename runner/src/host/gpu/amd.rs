//! Discovers AMD GPUs and reads their health from the sysfs files of the KFD and amdgpu drivers.

use std::collections::HashMap;
use std::fs::{self, File, OpenOptions};
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use gridci_proto::Gpu;
use itertools::Itertools;

use super::health::HealthSample;

const TOPOLOGY_PATH: &str = "/sys/class/kfd/kfd/topology";
pub const PCI_DEVICES_PATH: &str = "/sys/bus/pci/devices";
const XGMI_LINK_TYPE: u64 = 11;

type Properties = HashMap<String, u64>;

/// A numbered directory of the KFD topology, with its parsed `properties` file.
struct TopologyNode {
    number: u64,
    directory: PathBuf,
    properties: Properties,
}

/// Returns the numbered subdirectories of `directory` in ascending order. Skips unreadable ones,
/// which occur under a device cgroup.
fn read_nodes(directory: &Path) -> impl Iterator<Item = TopologyNode> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let nodes = entries.filter_map(|entry| {
        let text = fs::read_to_string(entry.path().join("properties")).ok()?;
        let pairs = text.lines().filter_map(|line| line.split_whitespace().collect_tuple());
        let properties =
            pairs.filter_map(|(key, value)| Some((key.to_owned(), value.parse().ok()?))).collect();
        Some(TopologyNode {
            number: entry.file_name().to_str()?.parse().ok()?,
            directory: entry.path(),
            properties,
        })
    });
    nodes.sorted_by_key(|node| node.number)
}

impl TopologyNode {
    fn get_property(&self, key: &str) -> Option<u64> {
        self.properties.get(key).copied().filter(|&value| value != 0)
    }

    /// Returns the PCI address of the card. The function number is always 0, because KFD stores the
    /// partition number in those bits.
    fn get_pci_address(&self) -> Option<String> {
        let (domain, location) =
            (self.get_property("domain").unwrap_or(0), self.get_property("location_id")?);
        Some(format!("{domain:04x}:{:02x}:{:02x}.0", location >> 8 & 0xff, location >> 3 & 0x1f))
    }

    fn get_partition_index(&self) -> u64 {
        let location = self.get_property("location_id").unwrap_or(0);
        (location & 7).max(location >> 28 & 0xf)
    }

    fn get_uuid(&self) -> Option<String> {
        self.get_property("unique_id").map(|id| format!("GPU-{id:016x}"))
    }

    fn get_render_device(&self) -> Option<String> {
        self.get_property("drm_render_minor").map(|minor| format!("/dev/dri/renderD{minor}"))
    }

    /// Returns the ID that all partitions of this node's card share, or `None` if the card is not
    /// partitioned. Some partitions differ only in their number.
    fn get_card_id(&self, gpu_nodes: &[TopologyNode]) -> Option<String> {
        let mut siblings =
            gpu_nodes.iter().filter(|node| node.get_pci_address() == self.get_pci_address());
        let first_sibling = siblings.clone().next()?;
        siblings
            .any(|sibling| sibling.get_partition_index() > 0)
            .then(|| first_sibling.get_uuid().or(first_sibling.get_pci_address()))?
    }

    fn get_gpu_id(&self, gpu_nodes: &[TopologyNode]) -> String {
        match (self.get_uuid(), self.get_card_id(gpu_nodes)) {
            (Some(uuid), Some(_)) => format!("{uuid}:{}", self.get_partition_index()),
            (Some(uuid), None)
                if gpu_nodes.iter().filter(|node| node.get_uuid() == self.get_uuid()).count()
                    == 1 =>
            {
                uuid
            }
            _ => format!("AMD-{}", self.get_property("drm_render_minor").unwrap_or(self.number)),
        }
    }

    fn is_usable(&self, problems: &mut Vec<String>) -> bool {
        let Some(file) = self.get_render_device() else { return false };
        match OpenOptions::new().read(true).write(true).open(&file) {
            Err(error) if error.raw_os_error() == Some(libc::EACCES) => {
                problems.push(format!(
                    "cannot open {file}: permission denied; add this user to the file's group"
                ));
                false
            }
            open_result => open_result.is_ok(),
        }
    }
}

/// Returns the AMD GPUs in ROCr's order. If `topology` is given, it is read instead of this host's,
/// and device files are not checked.
pub fn discover_gpus(topology: Option<&Path>, problems: &mut Vec<String>) -> Vec<Gpu> {
    let root = topology.unwrap_or(Path::new(TOPOLOGY_PATH));
    let gpu_nodes = read_nodes(&root.join("nodes"))
        .filter(|node| node.get_property("simd_count").is_some())
        .collect_vec();
    let usable_nodes =
        gpu_nodes.iter().filter(|node| topology.is_some() || node.is_usable(problems));
    let to_gpu = |(index, node): (u32, &TopologyNode)| {
        let id = node.get_gpu_id(&gpu_nodes);
        let memory_banks = read_nodes(&node.directory.join("mem_banks"))
            .filter(|bank| matches!(bank.get_property("heap_type"), Some(1 | 2)));
        let links = read_nodes(&node.directory.join("io_links"))
            .filter(|link| link.get_property("type") == Some(XGMI_LINK_TYPE));
        let peers = links.filter_map(|link| {
            gpu_nodes.iter().find(|peer| Some(peer.number) == link.get_property("node_to"))
        });
        // Drop a PCI address that does not exist at discovery, so that health checks do not report
        // the card as lost.
        let directory = node
            .get_pci_address()
            .map(|pci| Path::new(PCI_DEVICES_PATH).join(pci))
            .filter(|directory| topology.is_none() && directory.exists());
        let product =
            directory.as_ref().and_then(|directory| read_attribute(directory, "product_name"));
        Gpu {
            vendor: Gpu::AMD.into(),
            arch: node.get_property("gfx_target_version").map(|version| {
                format!("gfx{}{:x}{:x}", version / 10000, version / 100 % 100, version % 100)
            }),
            memory_mib: memory_banks
                .filter_map(|bank| bank.get_property("size_in_bytes"))
                .reduce(u64::saturating_add)
                .map(|bytes| bytes >> 20),
            model: product
                .or(node.get_property("device_id").map(|device| format!("device {device:#06x}"))),
            cuda: None,
            links: peers.map(|peer| peer.get_gpu_id(&gpu_nodes)).collect(),
            parent_id: node.get_card_id(&gpu_nodes),
            pci: node.get_pci_address().filter(|_| topology.is_some() || directory.is_some()),
            devices: node.get_render_device().into_iter().collect(),
            index: (node.get_uuid().as_ref() != Some(&id)).then_some(index),
            id,
        }
    };
    (0..).zip(usable_nodes).map(to_gpu).collect()
}

fn read_attribute(directory: &Path, name: &str) -> Option<String> {
    Some(fs::read_to_string(directory.join(name)).ok()?.trim().to_owned())
        .filter(|text| !text.is_empty())
}

/// Reads a health sample from `card`, the GPU's directory under `PCI_DEVICES_PATH`. A partition
/// reports the values of the entire card.
pub fn read_health_sample(card: &Path) -> HealthSample {
    let mut vendor = [0; 2];
    let is_lost = match File::open(card.join("config"))
        .and_then(|mut config| config.read_exact(&mut vendor))
    {
        Ok(()) => vendor == [0xff; 2],
        Err(error) => error.kind() == ErrorKind::NotFound,
    };
    let ras_directory = card.join("ras");
    let counters = fs::read_dir(&ras_directory).into_iter().flatten().flatten();
    let counters = counters.filter_map(|entry| {
        read_attribute(
            &ras_directory,
            entry.file_name().to_str().filter(|name| name.ends_with("_err_count"))?,
        )
    });
    let parse_uncorrected_count = |counts: String| {
        counts.lines().find_map(|line| line.strip_prefix("ue:")?.trim().parse::<u64>().ok())
    };
    let has_failed_page = read_attribute(&ras_directory, "gpu_vram_bad_pages")
        .is_some_and(|pages| pages.lines().any(|page| page.trim_end().ends_with('F')));
    let failure = match () {
        () if is_lost => Some("it has fallen off the bus"),
        () if has_failed_page => Some("a bad page of its memory could not be retired"),
        () => None,
    };
    HealthSample {
        failure: failure.map(str::to_owned),
        uncorrected_errors: counters
            .filter_map(parse_uncorrected_count)
            .reduce(u64::saturating_add),
        busy_percent: read_attribute(card, "gpu_busy_percent")
            .and_then(|percent| percent.parse().ok()),
        memory_mib: read_attribute(card, "mem_info_vram_used")
            .and_then(|bytes| Some(bytes.parse::<u64>().ok()? >> 20)),
        ..HealthSample::default()
    }
}

/// Returns the ROCm versions that are installed in `/opt` or `ROCM_PATH`.
pub fn list_rocm_versions() -> Vec<String> {
    let entries = fs::read_dir("/opt").into_iter().flatten().flatten();
    let roots = entries
        .filter(|entry| entry.file_name().to_string_lossy().starts_with("rocm"))
        .map(|entry| entry.path());
    let versions =
        roots.chain(std::env::var_os("ROCM_PATH").map(PathBuf::from)).filter_map(|root| {
            read_attribute(&root, ".info/version")
                .or_else(|| read_attribute(&root, "core/.info/version"))
        });
    versions
        .filter_map(|version| version.split('-').next().map(str::to_owned))
        .sorted()
        .dedup()
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn health_sample_is_read_from_pci_directory() {
        let devices = tempfile::tempdir().unwrap();
        let card = devices.path().join("0000:0a:00.0");
        assert_eq!(read_health_sample(&card).failure.unwrap(), "it has fallen off the bus");

        fs::create_dir_all(card.join("ras")).unwrap();
        let write_file = |name, content: &[u8]| fs::write(card.join(name), content).unwrap();
        write_file("config", b"\x02\x10");
        write_file("gpu_busy_percent", b"93\n");
        write_file("mem_info_vram_used", b"2147483648\n");
        write_file("ras/umc_err_count", b"ue: 2\nce: 700\n");
        write_file("ras/gfx_err_count", b"ue: 1\nce: 0\n");
        write_file("ras/gpu_vram_bad_pages", b"0x000000AF : 0x00001000 : R\n");
        let HealthSample { failure, uncorrected_errors, busy_percent, memory_mib, .. } =
            read_health_sample(&card);
        assert_eq!(
            (failure, uncorrected_errors, busy_percent, memory_mib),
            (None, Some(3), Some(93), Some(2048))
        );

        write_file("ras/gpu_vram_bad_pages", b"0x000000AF : 0x00001000 : F\n");
        assert!(read_health_sample(&card).failure.unwrap().contains("bad page"));
        write_file("config", b"\xff\xff");
        assert!(read_health_sample(&card).failure.unwrap().contains("fallen off"));
    }
}
