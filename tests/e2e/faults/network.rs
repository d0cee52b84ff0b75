//! Simulates hosts with network namespaces, connected by a bridge that has no route to other
//! networks.
//!
//! The namespaces are anonymous, so the kernel deletes each when its last reference closes, even if
//! the test crashes.

use std::fs::File;
use std::os::fd::AsFd;
use std::process::Command;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::support::{has_dependency, has_program, run_command};

/// The IP address of the bridge, in a range that is reserved for documentation.
pub const BRIDGE_ADDRESS: &str = "192.0.2.1";

/// An isolated network. Until it is dropped, the creating thread and the processes that the thread
/// spawns are in the bridge's namespace.
pub struct Network {
    original_namespace: File,
    bridge_namespace: File,
    host_count: u8,
}

/// A network namespace that is connected to the bridge by a veth pair.
pub struct Host {
    namespace: File,
    number: u8,
}

fn run_ip_command(arguments: &str) {
    run_command(Command::new("ip").args(arguments.split(' '))).assert_success();
}

fn enter_namespace(namespace: &File) {
    move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
}

fn create_namespace() -> Option<File> {
    let name = format!(
        "gridci-test-{}-{:?}",
        std::process::id(),
        rustix::thread::gettid().as_raw_nonzero()
    );
    (run_command(Command::new("ip").args(["netns", "add", &name])).exit_code == 0).then_some(())?;
    let namespace = File::open(format!("/run/netns/{name}"));
    run_ip_command(&format!("netns delete {name}"));
    Some(namespace.unwrap())
}

impl Network {
    pub fn new() -> Option<Self> {
        let bridge_namespace = has_program("ip").then(create_namespace)?;
        let bridge_namespace =
            has_dependency("root, to make network namespaces", bridge_namespace.is_some())
                .then_some(bridge_namespace)??;
        let network = Self {
            original_namespace: File::open("/proc/thread-self/ns/net").unwrap(),
            bridge_namespace,
            host_count: 1,
        };
        enter_namespace(&network.bridge_namespace);
        run_ip_command("link set lo up");
        // Without an explicit MAC address, a bridge changes its address when its ports change.
        run_ip_command("link add name hub up address 02:00:00:00:00:01 type bridge");
        run_ip_command(&format!("address add {BRIDGE_ADDRESS}/24 dev hub"));
        Some(network)
    }

    pub fn add_host(&mut self) -> Host {
        self.host_count += 1;
        let host = Host { namespace: create_namespace().unwrap(), number: self.host_count };
        let bridge_thread_id = rustix::thread::gettid().as_raw_nonzero();
        let configure_interface = || {
            enter_namespace(&host.namespace);
            run_ip_command(&format!(
                "link add name wire up type veth peer name port{} netns {bridge_thread_id}",
                host.number
            ));
            run_ip_command(&format!("address add {}/24 dev wire", host.get_address()));
            run_ip_command("link set lo up");
        };
        std::thread::scope(|scope| drop(scope.spawn(configure_interface)));
        host.reconnect();
        host
    }

    /// Calls `action` in the namespace of `host`, so that the processes it spawns run on that host.
    pub fn run_on_host<T>(&self, host: &Host, action: impl FnOnce() -> T) -> T {
        enter_namespace(&host.namespace);
        let result = action();
        enter_namespace(&self.bridge_namespace);
        result
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        enter_namespace(&self.original_namespace);
    }
}

impl Host {
    pub fn get_address(&self) -> String {
        format!("192.0.2.{}", self.number)
    }

    /// Silently drops all packets of this host; neither peer receives an error.
    pub fn disconnect(&self) {
        run_ip_command(&format!("link set port{} nomaster", self.number));
    }

    pub fn reconnect(&self) {
        run_ip_command(&format!("link set port{} master hub up", self.number));
    }
}
