//! Container images that are built from the programs installed on this machine.

use std::path::PathBuf;
use std::process::Command;
use std::sync::OnceLock;

use super::{get_project_path, has_dependency, run_command};

/// An image with only BusyBox: no C library, bash, git or Node.
pub const BUSYBOX_IMAGE: &str = "localhost/gridci-test-busybox";

/// Builds the image `name` from BusyBox and the files that `setup_script` adds to its working
/// directory. Returns true if the image runs.
pub fn import_image(name: &str, setup_script: &str) -> bool {
    let script = format!(
        r#"set -euo pipefail
        cd "$(mktemp -d)"; trap 'rm -r "$PWD"' EXIT; chmod 755 .
        mkdir bin etc; mkdir -m 1777 tmp; echo root:x:0:0::/root:/bin/sh > etc/passwd
        with_libraries() {{ cp "$1" bin; for file in $(ldd "$1" | grep -o '/[^ ]*'); do cp --parents "$file" .; done; }}
        with_libraries "$(type -P busybox)"
        for applet in $(bin/busybox --list); do [ -e "bin/$applet" ] || ln -s busybox "bin/$applet"; done
        {setup_script}
        tar -c . | podman import --quiet - {name}
        podman run --rm {name} true"#
    );
    run_command(
        Command::new("bash").args(["-c", &script]).env("CONTAINERS_CONF", get_config_path()),
    )
    .exit_code
        == 0
}

/// Returns the path of the Podman configuration for the tests.
pub fn get_config_path() -> PathBuf {
    get_project_path(".ci/containers.conf")
}

pub fn has_busybox() -> bool {
    static IS_READY: OnceLock<bool> = OnceLock::new();
    has_dependency(
        "a working podman, with busybox",
        *IS_READY.get_or_init(|| import_image(BUSYBOX_IMAGE, "")),
    )
}
