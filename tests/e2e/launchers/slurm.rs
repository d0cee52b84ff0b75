//! A real single-node Slurm cluster with a private configuration, munge key and ports, and four
//! fake GPUs.

use std::process::Command;

use gridci_test_dependencies::find_free_ports;

use super::Scheduler;
use crate::support::{Process, Sandbox, has_program, run_command, wait_until};

pub struct Slurm {
    _daemons: [Process; 3],
    sandbox: Sandbox,
}

impl Slurm {
    pub fn start() -> Option<Self> {
        let is_installed = ["munged", "slurmctld", "slurmd"].into_iter().all(has_program);
        let sandbox = is_installed.then(|| Sandbox::new(""))?;
        sandbox.create_gpu_devices("nvidia", 4)?;
        sandbox.add_fake_gpus(4);
        let ([controller_port, node_port], root) = (find_free_ports(), sandbox.get_path(""));
        let root = root.display();
        let settings = format!(
            "ClusterName=test
            SlurmctldHost=localhost(127.0.0.1)
            SlurmctldPort={controller_port}
            SlurmdPort={node_port}
            CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
            AuthInfo=socket={root}munge.socket
            StateSaveLocation={root}state
            SlurmdSpoolDir={root}spool
            SlurmctldPidFile={root}slurmctld.pid
            SlurmdPidFile={root}slurmd.pid
            MailProg=/bin/true
            ProctrackType=proctrack/linuxproc
            SelectType=select/cons_tres
            SelectTypeParameters=CR_CPU
            SchedulerParameters=batch_sched_delay=0,sched_interval=1
            SlurmdParameters=config_overrides
            GetEnvTimeout=60
            GresTypes=gpu
            NodeName=node NodeAddr=127.0.0.1 CPUs=16 RealMemory=16000 Gres=gpu:h100:4
            PartitionName=main Nodes=node Default=YES MaxTime=24:00:00\n"
        );
        let settings = sandbox.write_file("slurm.conf", settings);
        sandbox.write_file("gres.conf", format!("Name=gpu Type=h100 File={root}dev/gpu[0-3]\n"));
        sandbox
            .run_shell("cd ..; mkdir state spool; umask 077; head -c 128 /dev/urandom > munge.key");
        let start_daemon = |program: &str, flags: &str| {
            let mut command = Command::new(program);
            command.current_dir(sandbox.get_path("")).env("SLURM_CONF", &settings);
            sandbox.spawn_process(program, command.args(flags.split(' ')))
        };
        let file_flags = format!("--key-file=munge.key --socket={root}munge.socket");
        let munge = start_daemon(
            "munged",
            &format!("-F -f {file_flags} --pid-file={root}munge.pid --seed-file={root}seed"),
        );
        sandbox.wait_for_text("munged.err", "work threads");
        let daemons =
            [start_daemon("slurmd", "-D -N node"), start_daemon("slurmctld", "-D"), munge];
        let slurm = Self { _daemons: daemons, sandbox };
        wait_until("the node is idle", || {
            run_command(&mut slurm.build_command("sinfo -ho %T")).stdout == "idle\n"
        });
        Some(slurm)
    }

    fn build_command(&self, script: &str) -> Command {
        let mut command = Command::new("bash");
        command.args(["-c", script]).env("SLURM_CONF", self.sandbox.get_path("slurm.conf"));
        command
    }

    #[track_caller]
    fn run_script(&self, script: &str) -> Vec<String> {
        run_command(&mut self.build_command(script))
            .assert_success()
            .stdout
            .lines()
            .map(Into::into)
            .collect()
    }

    /// Returns the launcher's `slurm:` key with `extra_keys` added.
    pub fn build_settings(&self, extra_keys: &str) -> String {
        let (settings, nvml_directory) =
            (self.sandbox.get_path("slurm.conf"), self.sandbox.get_path("nvml"));
        let (settings, nvml_directory) = (settings.display(), nvml_directory.display());
        let setup = format!(
            "export LD_LIBRARY_PATH={nvml_directory} {}={nvml_directory}",
            gridci_fake_nvml::ROOT_ENV_VAR
        );
        format!(
            "slurm: {{ prefix: [env, SLURM_CONF={settings}], gpu-type: h100, setup: {setup}, {extra_keys} }}"
        )
    }
}

impl Scheduler for Slurm {
    fn get_settings(&self) -> String {
        self.build_settings(&format!(
            "options: [--output={}]",
            self.sandbox.get_path("%j.log").display()
        ))
    }

    fn set_schedulable(&self, is_schedulable: bool) {
        let state = if is_schedulable { "UP" } else { "DOWN" };
        self.run_script(&format!("scontrol update PartitionName=main State={state}"));
    }

    fn list_active_jobs(&self) -> Vec<String> {
        self.run_script("squeue -ho %j")
    }

    fn list_gpu_requests(&self) -> Vec<u32> {
        let parse_gpu_count = |gres: String| {
            gres.split_once("gpu:h100:")
                .map_or(0, |(_, parse_gpu_count)| parse_gpu_count.parse().unwrap())
        };
        self.run_script("squeue --states=all -ho %b").into_iter().map(parse_gpu_count).collect()
    }

    fn describe_jobs(&self) -> String {
        let logs = self.sandbox.run_shell("find .. -name '*.log' -exec cat {} +");
        self.run_script("scontrol --details show job").concat() + &logs
    }

    fn read_token(&self, name: &str) -> String {
        let script =
            self.run_script(&format!("scontrol write batch_script $(squeue -ho %i -n {name}) -"));
        let line =
            script.iter().find_map(|line| line.strip_prefix("export GRIDCI_TOKEN=")).unwrap();
        shlex::split(line).unwrap().remove(0)
    }

    fn add_job(&self, name: &str, _template_name: &str) {
        self.run_script(&format!("sbatch --begin=now+1hour --job-name={name} --wrap=true"));
    }

    fn evict_job(&self, name: &str) {
        self.run_script(&format!("scancel --name={name}"));
    }
}

impl Drop for Slurm {
    /// Cancels all jobs, which would otherwise keep running after the daemons exit.
    fn drop(&mut self) {
        let wait_script = r#"for _ in {1..60}; do [[ $(squeue -h) ]] || break; sleep 1; done"#;
        run_command(&mut self.build_command(&format!("scancel --me && {wait_script}")));
    }
}
