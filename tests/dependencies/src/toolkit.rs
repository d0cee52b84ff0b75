//! Installs the npm packages that `tests/toolkit/package.json` lists.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

/// Returns the `node_modules` directory. The first call runs `npm install`, unless an earlier test
/// process has installed the same `package.json`.
pub fn install_toolkit() -> &'static Path {
    static MODULES_DIRECTORY: LazyLock<PathBuf> = LazyLock::new(|| {
        let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("../toolkit");
        let lock = File::open(&directory).unwrap();
        lock.lock().unwrap();
        let manifest = fs::read(directory.join("package.json")).unwrap();
        let installed_manifest = directory.join("node_modules/.installed-package.json");
        if fs::read(&installed_manifest).ok().as_ref() != Some(&manifest) {
            let output = Command::new("npm")
                .args(["install", "--no-package-lock", "--no-audit", "--ignore-scripts"])
                .current_dir(&directory)
                .output()
                .expect("cannot start npm, which installs the packages of tests/toolkit");
            let stderr = String::from_utf8_lossy(&output.stderr);
            assert!(output.status.success(), "npm install failed in tests/toolkit:\n{stderr}");
            fs::write(installed_manifest, manifest).unwrap();
        }
        directory.join("node_modules").canonicalize().unwrap()
    });
    &MODULES_DIRECTORY
}
