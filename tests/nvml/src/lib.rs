//! A fake of the subset of NVML's C interface that gridci calls, backed by files that a test can
//! modify.
//!
//! The directory named by [`ROOT_ENV_VAR`] has one subdirectory per GPU, named by its index, with
//! one file per attribute. A MIG instance is a numbered subdirectory of its GPU's directory. A
//! missing file results in `NVML_ERROR_NOT_SUPPORTED`.

// NVML defines the function names and requires callers to pass valid pointers.
#![allow(unsafe_code, non_snake_case, clippy::missing_safety_doc)]

use std::ffi::{CStr, c_char};
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};

use nvml_wrapper_sys::bindings::{
    nvmlEventData_t, nvmlFieldValue_t, nvmlMemory_v2_t, nvmlPciInfo_t, nvmlUtilization_t,
};

pub const ROOT_ENV_VAR: &str = "NVML_FAKE_ROOT";

const NOT_SUPPORTED: u32 = 3;
const NOT_FOUND: u32 = 6;
const TIMEOUT: u32 = 10;

/// A device handle: `gpu_index + 1`, plus `100 * (instance_index + 1)` for a MIG instance.
type Handle = usize;
const SYSTEM_HANDLE: Handle = 0;

/// The one GPU that this process has registered for events, and the index of its next undelivered
/// Xid.
static REGISTERED_GPU: AtomicUsize = AtomicUsize::new(0);
static NEXT_XID_INDEX: AtomicUsize = AtomicUsize::new(0);

fn get_device_directory(handle: Handle) -> PathBuf {
    let indexes =
        [handle % 100, handle / 100].into_iter().filter_map(|number| number.checked_sub(1));
    let root = PathBuf::from(std::env::var_os(ROOT_ENV_VAR).unwrap_or_default());
    indexes.fold(root, |directory, index| directory.join(index.to_string()))
}

fn read_text(handle: Handle, name: &str) -> Option<String> {
    Some(std::fs::read_to_string(get_device_directory(handle).join(name)).ok()?.trim().to_owned())
}

fn read_numbers(handle: Handle, name: &str) -> Vec<u64> {
    read_text(handle, name)
        .iter()
        .flat_map(|text| text.split_whitespace())
        .flat_map(str::parse)
        .collect()
}

fn read_number(handle: Handle, name: &str) -> Option<u64> {
    read_numbers(handle, name).first().copied()
}

/// Runs `operation` and returns an NVML status code. If the device has an `error` file, returns the
/// code in it instead. Blocks while the device has a `hangs` file.
fn run_call(handle: Handle, operation: impl FnOnce() -> Option<()>) -> u32 {
    while read_text(handle, "hangs").is_some() {
        std::thread::sleep(std::time::Duration::from_millis(50));
    }
    read_number(handle, "error")
        .map_or_else(|| operation().map_or(NOT_SUPPORTED, |()| 0), |code| code as u32)
}

unsafe fn write_value<T: TryFrom<u64>>(
    handle: Handle,
    output_pointer: *mut T,
    value: Option<u64>,
) -> u32 {
    run_call(handle, || value?.try_into().ok().map(|value| unsafe { output_pointer.write(value) }))
}

unsafe fn write_text(handle: Handle, output_pointer: *mut c_char, name: &str) -> u32 {
    run_call(handle, || {
        let text = read_text(handle, name)? + "\0";
        unsafe { output_pointer.copy_from(text.as_ptr().cast(), text.len()) };
        Some(())
    })
}

unsafe fn write_pci_bus(
    handle: Handle,
    output_pointer: *mut nvmlPciInfo_t,
    bus: Option<u64>,
) -> u32 {
    unsafe { write_value(handle, &raw mut (*output_pointer).bus, bus) }
}

unsafe fn write_handle(output_pointer: *mut Handle, handle: Handle) -> u32 {
    if get_device_directory(handle).is_dir() {
        unsafe { write_value(handle, output_pointer, Some(handle as u64)) }
    } else {
        NOT_FOUND
    }
}

macro_rules! export {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe)]
        pub unsafe extern "C" fn $name($($argument: $kind),*) -> u32 {
            unsafe { $body }
        }
    )*};
}

export! {
    fn nvmlInit_v2() { run_call(SYSTEM_HANDLE, || Some(())) }
    fn nvmlShutdown() { 0 }
    fn nvmlSystemGetCudaDriverVersion_v2(out: *mut i32) { write_value(SYSTEM_HANDLE, out, read_number(SYSTEM_HANDLE, "cuda")) }
    fn nvmlDeviceGetCount_v2(out: *mut u32) {
        write_value(SYSTEM_HANDLE, out, Some((1..100).take_while(|&card| get_device_directory(card).is_dir()).count() as u64))
    }
    fn nvmlDeviceGetHandleByIndex_v2(index: u32, out: *mut Handle) { write_handle(out, index as usize + 1) }
    fn nvmlDeviceGetHandleByUUID(uuid: *const c_char, out: *mut Handle) {
        let requested_uuid = CStr::from_ptr(uuid).to_str().ok();
        let matching_handle = (1..800).find(|&handle| read_text(handle, "uuid").as_deref() == requested_uuid);
        matching_handle.map_or(NOT_FOUND, |handle| write_handle(out, handle))
    }
    fn nvmlDeviceGetUUID(gpu: Handle, out: *mut c_char, _length: u32) { write_text(gpu, out, "uuid") }
    fn nvmlDeviceGetName(gpu: Handle, out: *mut c_char, _length: u32) { write_text(gpu, out, "name") }
    fn nvmlDeviceGetMinorNumber(gpu: Handle, out: *mut u32) { write_value(gpu, out, read_number(gpu, "minor")) }
    fn nvmlDeviceGetPciInfo_v3(gpu: Handle, out: *mut nvmlPciInfo_t) { write_pci_bus(gpu, out, read_number(gpu, "bus")) }
    fn nvmlDeviceGetCudaComputeCapability(gpu: Handle, major: *mut i32, minor: *mut i32) {
        let capability = read_number(gpu, "capability");
        write_value(gpu, major, capability.map(|digits| digits / 10)).max(write_value(gpu, minor, capability.map(|digits| digits % 10)))
    }
    fn nvmlDeviceGetMemoryInfo_v2(gpu: Handle, out: *mut nvmlMemory_v2_t) {
        (*out).used = read_number(gpu, "used_mib").unwrap_or(1) << 20;
        write_value(gpu, &raw mut (*out).total, read_number(gpu, "total_mib").map(|mib| mib << 20))
    }
    fn nvmlDeviceGetUtilizationRates(gpu: Handle, out: *mut nvmlUtilization_t) {
        write_value(gpu, &raw mut (*out).gpu, read_number(gpu, "busy"))
    }
    fn nvmlDeviceGetTotalEccErrors(gpu: Handle, _kind: u32, _counter: u32, out: *mut u64) {
        write_value(gpu, out, read_number(gpu, "ecc"))
    }
    fn nvmlDeviceGetFieldValues(gpu: Handle, _count: i32, out: *mut nvmlFieldValue_t) {
        (*out).valueType = 1;
        (*out).nvmlReturn = write_value(gpu, &raw mut (*out).value.uiVal, read_number(gpu, &format!("field-{}", (*out).fieldId)));
        0
    }
    fn nvmlDeviceGetMigMode(gpu: Handle, current: *mut u32, _pending: *mut u32) {
        write_value(gpu, current, read_number(gpu, "mig"))
    }
    fn nvmlDeviceGetMaxMigDeviceCount(gpu: Handle, out: *mut u32) { write_value(gpu, out, Some(7)) }
    fn nvmlDeviceGetMigDeviceHandleByIndex(gpu: Handle, index: u32, out: *mut Handle) {
        write_handle(out, gpu + 100 * (index as usize + 1))
    }
    // The `links` file lists the PCI bus of the remote end of each NVLink.
    fn nvmlDeviceGetNvLinkState(gpu: Handle, link: u32, out: *mut u32) {
        write_value(gpu, out, read_numbers(gpu, "links").get(link as usize).map(|_| 1))
    }
    fn nvmlDeviceGetNvLinkRemotePciInfo_v2(gpu: Handle, link: u32, out: *mut nvmlPciInfo_t) {
        write_pci_bus(gpu, out, read_numbers(gpu, "links").get(link as usize).copied())
    }
    fn nvmlEventSetCreate(out: *mut usize) { write_value(SYSTEM_HANDLE, out, Some(1)) }
    fn nvmlEventSetFree(_set: usize) { 0 }
    fn nvmlDeviceRegisterEvents(gpu: Handle, _kinds: u64, _set: usize) {
        REGISTERED_GPU.store(gpu, Ordering::Relaxed);
        NEXT_XID_INDEX.store(read_numbers(gpu, "xids").len(), Ordering::Relaxed);
        0
    }
    fn nvmlEventSetWait_v2(_set: usize, out: *mut nvmlEventData_t, _timeout_ms: u32) {
        let xids = read_numbers(REGISTERED_GPU.load(Ordering::Relaxed), "xids");
        let Some(&xid) = xids.get(NEXT_XID_INDEX.load(Ordering::Relaxed)) else { return TIMEOUT };
        NEXT_XID_INDEX.fetch_add(1, Ordering::Relaxed);
        ((*out).eventType, (*out).eventData) = (8, xid);
        0
    }
}
