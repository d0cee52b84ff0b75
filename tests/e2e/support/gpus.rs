//! Fake GPUs: device lists for `--gpus`, and a fake NVML library.

use std::process::Command;

use serde_json::{Value, json};

use super::{Cluster, Sandbox, has_dependency};

impl Sandbox {
    /// Writes a list of `count` GPUs named `GPU-0`, `GPU-1` and so on, and returns the `--gpus`
    /// flag for it.
    pub fn write_gpu_list(&self, count: usize) -> String {
        let build_gpu = |number| json!({ "vendor": "nvidia", "id": format!("GPU-{number}"), "arch": "sm_90", "memory_mib": 81_559 });
        format!(
            "--gpus={}",
            self.write_file("gpus.json", Value::from_iter((0..count).map(build_gpu)).to_string())
        )
    }

    /// Like [`write_gpu_list`](Self::write_gpu_list), but also creates a device file `dev/gpuN` for
    /// each GPU. No driver uses their major number, so a permitted open fails with "No such
    /// device".
    pub fn create_gpu_devices(&self, vendor: &str, count: usize) -> Option<String> {
        let mknod_script = format!(
            "mkdir ../dev; for n in $(seq 0 {}); do mknod -m 666 ../dev/gpu$n c 60 $n; done",
            count - 1
        );
        let is_created =
            super::run_command(self.build_command("bash").args(["-ec", &mknod_script])).exit_code
                == 0;
        let build_gpu = |number| json!({ "vendor": vendor, "id": format!("GPU-{number}"), "devices": [self.get_path(&format!("dev/gpu{number}"))] });
        let list = Value::from_iter((0..count).map(build_gpu)).to_string();
        has_dependency("root, to make device files", is_created)
            .then(|| format!("--gpus={}", self.write_file("gpus.json", list)))
    }

    /// Adds `count` GPUs named `GPU-0`, `GPU-1` and so on to the fake NVML library. Jobs can change
    /// their attributes in `$SANDBOX/nvml`.
    pub fn add_fake_gpus(&self, count: usize) {
        self.write_file("nvml/cuda", "12080");
        for index in 0..count {
            let unique_attributes = [
                ("uuid", format!("GPU-{index}")),
                ("bus", (16 + index).to_string()),
                ("minor", (7 - index).to_string()),
            ];
            let common_attributes = [
                ("name", "H100"),
                ("capability", "90"),
                ("total_mib", "81559"),
                ("ecc", "0"),
                ("busy", "0"),
            ];
            for (name, value) in unique_attributes
                .into_iter()
                .chain(common_attributes.map(|(name, value)| (name, value.into())))
            {
                self.write_file(&format!("nvml/{index}/{name}"), value);
            }
        }
        let library = std::env::current_exe().unwrap().with_file_name("libgridci_fake_nvml.so");
        self.run_shell(&format!(
            "ln -s {} ../nvml/libnvidia-ml.so.1; chmod -R a+rwX ../nvml",
            library.display()
        ));
    }

    /// Hides the host's real GPUs from `command`, and makes it load the fake NVML library if the
    /// sandbox has one.
    pub(super) fn use_fake_gpus(&self, command: &mut Command) {
        command.env("ROCR_VISIBLE_DEVICES", "");
        if self.get_path("nvml").exists() {
            command.env_remove("CUDA_VISIBLE_DEVICES");
            command
                .env("LD_LIBRARY_PATH", self.get_path("nvml"))
                .env(gridci_fake_nvml::ROOT_ENV_VAR, self.get_path("nvml"));
        } else {
            command.env("CUDA_VISIBLE_DEVICES", "");
        }
    }
}

impl Cluster {
    pub fn describe_runner(&self, name: &str) -> Value {
        let runners = self.run_client(&["runners", "--json"]).assert_success().parse_json();
        runners
            .as_array()
            .unwrap()
            .iter()
            .find(|runner| runner["name"] == name)
            .cloned()
            .unwrap_or_default()
    }

    /// Returns the GPUs of the runner `name` that are not free, formatted like `GPU-3 quarantined:
    /// REASON`.
    pub fn list_unavailable_gpus(&self, name: &str) -> Vec<String> {
        let runner = self.describe_runner(name);
        let unavailable_gpus =
            runner["gpus"].as_array().unwrap().iter().filter(|gpu| gpu["state"] != "free");
        let to_text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        unavailable_gpus
            .map(|gpu| {
                format!(
                    "{} {}: {}",
                    to_text(&gpu["id"]),
                    to_text(&gpu["state"]),
                    to_text(&gpu["reason"])
                )
            })
            .collect()
    }
}
