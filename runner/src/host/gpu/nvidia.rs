//! Discovers NVIDIA GPUs and reads their health through NVML, which is loaded dynamically if the
//! host has it.

use std::collections::HashSet;
use std::fs;

use gridci_proto::Gpu;
use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError};
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::sys_exports::field_id::{
    NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, NVML_FI_DEV_REMAPPED_FAILURE,
};
use nvml_wrapper::{Device, EventSet, Nvml};

use super::amd::PCI_DEVICES_PATH;
use super::health::HealthSample;

const MAX_LINKS: u32 = 36;
/// Limits the events per sample, so that a program that faults in a loop cannot block sampling.
const MAX_EVENTS: usize = 1000;

/// Returns the NVIDIA GPUs in NVML's order, which is PCI bus order. For a card in MIG mode, returns
/// its instances instead.
pub fn discover_gpus(problems: &mut Vec<String>) -> Vec<Gpu> {
    let nvml = match Nvml::init() {
        Ok(nvml) => nvml,
        Err(NvmlError::LibloadingError(_)) => return Vec::new(),
        Err(error) => {
            problems.push(format!(
                "NVIDIA's driver is installed, but NVML cannot be initialized: {error}"
            ));
            return Vec::new();
        }
    };
    let cuda = nvml
        .sys_cuda_driver_version()
        .ok()
        .map(|version| format!("{}.{}", version / 1000, version % 1000 / 10));
    let mut cards = Vec::new();
    for index in 0..nvml.device_count().unwrap_or(0) {
        match nvml
            .device_by_index(index)
            .and_then(|device| Ok((query_gpu(&device, &cuda)?, device)))
        {
            Ok(card) => cards.push(card),
            // A device cgroup denies access to this GPU.
            Err(NvmlError::NoPermission) => {}
            Err(error) => problems.push(format!("NVIDIA's GPU {index} is not offered: {error}")),
        }
    }
    let card_endpoints: Vec<_> =
        cards.iter().map(|(_, device)| list_nvlink_endpoints(device)).collect();
    // An NVLink whose remote endpoint is not a card leads to an NVSwitch, which connects all cards
    // attached to it.
    let is_attached_to_switch = |endpoints: &HashSet<String>| {
        endpoints
            .iter()
            .any(|endpoint| cards.iter().all(|(card, _)| card.pci.as_ref() != Some(endpoint)))
    };
    let mut gpus = Vec::new();
    for ((card, device), endpoints) in cards.iter().zip(&card_endpoints) {
        if device.mig_mode().is_ok_and(|mode| mode.current == 1) {
            let instances = list_mig_instances(card, device);
            problems.extend(
                instances
                    .is_empty()
                    .then(|| format!("{} is in MIG mode, and has no instance", card.id)),
            );
            gpus.extend(instances);
            continue;
        }
        let peers = cards.iter().zip(&card_endpoints).filter(|((peer, _), peer_endpoints)| {
            let is_direct = peer.pci.as_ref().is_some_and(|pci| endpoints.contains(pci));
            peer.id != card.id
                && (is_direct
                    || (is_attached_to_switch(endpoints) && is_attached_to_switch(peer_endpoints)))
        });
        let devices = card.devices.iter().cloned().chain(list_dri_devices(card)).collect();
        gpus.push(Gpu {
            links: peers.map(|((peer, _), _)| peer.id.clone()).collect(),
            devices,
            ..card.clone()
        });
    }
    gpus
}

fn query_gpu(device: &Device, cuda: &Option<String>) -> Result<Gpu, NvmlError> {
    Ok(Gpu {
        vendor: Gpu::NVIDIA.into(),
        id: device.uuid()?,
        arch: device
            .cuda_compute_capability()
            .ok()
            .map(|capability| format!("sm_{}{}", capability.major, capability.minor)),
        memory_mib: device.memory_info().ok().map(|memory| memory.total >> 20),
        model: device.name().ok(),
        cuda: cuda.clone(),
        pci: device.pci_info().ok().map(|pci| format_pci_address(&pci)),
        devices: device
            .minor_number()
            .ok()
            .map(|minor| format!("/dev/nvidia{minor}"))
            .into_iter()
            .collect(),
        ..Gpu::default()
    })
}

fn format_pci_address(pci: &nvml_wrapper::struct_wrappers::device::PciInfo) -> String {
    format!("{:04x}:{:02x}:{:02x}.0", pci.domain, pci.bus, pci.device)
}

/// Returns the remote PCI address of each active NVLink of `device`. An unknown address is an empty
/// string.
fn list_nvlink_endpoints(device: &Device) -> HashSet<String> {
    let active_links = (0..MAX_LINKS)
        .map(|link| device.link_wrapper_for(link))
        .filter(|link| link.is_active().unwrap_or(false));
    active_links
        .map(|link| link.remote_pci_info().map(|pci| format_pci_address(&pci)).unwrap_or_default())
        .collect()
}

/// Returns the card's device files in `/dev/dri`, which EGL and Vulkan use.
fn list_dri_devices(card: &Gpu) -> impl Iterator<Item = String> {
    let entries = card
        .pci
        .iter()
        .flat_map(|pci| fs::read_dir(format!("{PCI_DEVICES_PATH}/{pci}/drm")))
        .flatten()
        .flatten();
    let files = entries.map(|entry| format!("/dev/dri/{}", entry.file_name().display()));
    files.filter(|file| fs::exists(file).unwrap_or(false))
}

fn list_mig_instances(card: &Gpu, device: &Device) -> Vec<Gpu> {
    let find_capability_device = |path: String| {
        let text =
            fs::read_to_string(format!("/proc/driver/nvidia/capabilities/{path}/access")).ok()?;
        let minor = text.lines().find_map(|line| line.strip_prefix("DeviceFileMinor:"))?.trim();
        Some(format!("/dev/nvidia-caps/nvidia-cap{minor}"))
    };
    let list_instance_devices = |instance: &Device| {
        let (gpu_instance_id, compute_instance_id) =
            crate::sys::ffi::get_mig_instance_ids(instance)?;
        let directory = format!("gpu{}/mig/gi{gpu_instance_id}", device.minor_number().ok()?);
        Some(vec![
            card.devices.first()?.clone(),
            find_capability_device(format!("{directory}/ci{compute_instance_id}"))?,
            find_capability_device(directory)?,
        ])
    };
    let handles = (0..device.mig_device_count().unwrap_or(0))
        .filter_map(|index| device.mig_device_by_index(index).ok());
    let query_instance = |instance: Device| {
        let instance_gpu = query_gpu(&instance, &card.cuda).ok()?;
        let (arch, pci, devices) = (
            card.arch.clone(),
            card.pci.clone(),
            list_instance_devices(&instance).unwrap_or_default(),
        );
        Some(Gpu { arch, pci, devices, parent_id: Some(card.id.clone()), ..instance_gpu })
    };
    handles.filter_map(query_instance).collect()
}

/// Reads the health of one GPU, including all Xid errors since the reader was created.
pub struct HealthReader<'a> {
    device: Device<'a>,
    card: Device<'a>,
    events: Option<EventSet<'a>>,
}

impl<'a> HealthReader<'a> {
    pub fn new(nvml: &'a Nvml, gpu: &Gpu) -> Result<Self, NvmlError> {
        let card = nvml.device_by_uuid(gpu.parent_id.as_deref().unwrap_or(&gpu.id))?;
        let events = nvml.create_event_set().ok().and_then(|event_set| {
            card.register_events(EventTypes::CRITICAL_XID_ERROR, event_set).ok()
        });
        Ok(Self { device: nvml.device_by_uuid(&*gpu.id)?, card, events })
    }

    fn read_field(&self, id: u32) -> u64 {
        let sample =
            self.card.field_values_for(&[FieldId(id)]).into_iter().flatten().flatten().next();
        match sample.and_then(|sample| sample.value.ok()) {
            Some(SampleValue::U32(value)) => value.into(),
            Some(SampleValue::U64(value)) => value,
            _ => 0,
        }
    }

    pub fn read_sample(&self) -> HealthSample {
        let events =
            self.events.iter().flat_map(|event_set| std::iter::from_fn(|| event_set.wait(0).ok()));
        let xids = events.take(MAX_EVENTS).filter_map(|event| match event.event_data? {
            XidError::Value(xid) => Some(xid),
            XidError::Unknown => None,
        });
        let (xids, memory) = (xids.collect(), self.device.memory_info());
        let recovery_action = self.read_field(NVML_FI_DEV_GET_GPU_RECOVERY_ACTION);
        let failure = match &memory {
            Err(NvmlError::GpuLost) => Some("it has fallen off the bus"),
            Err(NvmlError::ResetRequired) => Some("its driver requests a reset"),
            _ if recovery_action == 2 => Some("its driver requests a restart of the host"),
            _ if recovery_action > 0 => Some("its driver requests a reset"),
            _ if self.read_field(NVML_FI_DEV_REMAPPED_FAILURE) > 0 => {
                Some("a bad row of its memory could not be remapped")
            }
            _ => None,
        };
        HealthSample {
            failure: failure.map(str::to_owned),
            is_host_restart_required: recovery_action == 2,
            xids,
            uncorrected_errors: self
                .card
                .total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile)
                .ok(),
            busy_percent: self.device.utilization_rates().ok().map(|rates| rates.gpu),
            memory_mib: memory.ok().map(|memory| memory.used >> 20),
        }
    }
}
