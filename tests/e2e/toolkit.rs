//! Tests the artifact, cache and OIDC clients of the `@actions` npm packages against the runner's
//! endpoint.

use gridci_test_dependencies::install_toolkit;

use crate::support::{Sandbox, has_program, images};

/// An action that evaluates its `script` input with the toolkit packages in scope.
const SCRIPT_ACTION: &str = "import artifact from '@actions/artifact'; import * as cache from '@actions/cache'; import * as core from '@actions/core';
await eval(`(async () => { ${core.getInput('script')} })()`);";

/// Runs `workflow` with `toolkit/script@v1` mapped to `SCRIPT_ACTION`. Returns `None` if Node is
/// not installed.
fn run_toolkit_workflow(workflow: &str) -> Option<crate::support::Output> {
    has_program("node").then(|| {
        let sandbox = Sandbox::new(workflow);
        sandbox.write_file("action/main.mjs", SCRIPT_ACTION);
        sandbox.write_file("action/action.yml", "runs: {using: node20, main: main.mjs}");
        std::os::unix::fs::symlink(install_toolkit(), sandbox.get_path("action/node_modules")).unwrap();
        let rules = format!("node: {{mirror: null}}\ncontainers: {{engine: podman}}\nactions: {{toolkit/script: {}}}", sandbox.get_path("action").display());
        // The clients treat any other loopback host name as GitHub Enterprise Server, which they do
        // not support.
        sandbox.run_workflow(&["--config", &sandbox.write_file("rules.yml", rules), "--github-url=http://github.localhost"])
    })
}

const EXCHANGE_WORKFLOW: &str = "on: push
jobs:
  first:
    runs-on: self-hosted
    container: IMAGE
    steps:
    - run: mkdir out; head -c 20000000 /dev/urandom > out/big; echo text > out/small; sha256sum out/big > out/sum
    # A zip inside a zip, whose markers a streaming reader could take for the outer one's.
    - {uses: actions/upload-artifact@v4, with: {name: inner, path: out}}
    - {uses: actions/download-artifact@v8, with: {name: inner, path: out, skip-decompress: true}}
    - run: mv out/inner.zip out/big; sha256sum out/big > out/sum
    - {uses: actions/upload-artifact@v4, with: {name: built-in, path: out}}
    - uses: toolkit/script@v1
      with:
        script: |
          await artifact.uploadArtifact('npm', ['out/big', 'out/sum'], 'out');
          await artifact.uploadArtifact('doomed', ['out/small'], 'out');
          await artifact.uploadArtifact('small', ['out/small'], 'out', {skipArchive: true});
          await artifact.uploadArtifact('npm', ['out/sum'], 'out').catch(error => console.log(`<${error.message.includes('already exists')}>`));
          await artifact.deleteArtifact('doomed');
  second:
    needs: first
    runs-on: self-hosted
    container: IMAGE
    steps:
    - uses: toolkit/script@v1
      with:
        script: |
          const {artifacts} = await artifact.listArtifacts();
          console.log(`<${artifacts.map(one => one.name).sort()}>`);
          for (const {id, name, digest} of artifacts) {
            const {digestMismatch} = await artifact.downloadArtifact(id, {path: `${name}/out`, expectedHash: digest});
            if (digestMismatch) throw new Error(name);
          }
    - {uses: actions/download-artifact@v4, with: {name: npm, path: again/out}}
    - run: for copy in built-in npm again; do (cd $copy; sha256sum -c out/sum); done; echo \"<$(cat small/out/small built-in/out/small | xargs)>\"";

const EXPECTED_EXCHANGE_OUTPUT: [&str; 3] = ["<true>", "<built-in,inner,npm,small>", "<text text>"];

#[test]
fn artifact_client_and_built_in_actions_exchange_artifacts() {
    run_toolkit_workflow(&EXCHANGE_WORKFLOW.replace("IMAGE", "${{ null }}"))
        .map(|output| output.assert_success().assert_stderr_contains(&EXPECTED_EXCHANGE_OUTPUT));
}

#[test]
fn artifact_client_works_inside_container() {
    if images::has_busybox() {
        run_toolkit_workflow(&EXCHANGE_WORKFLOW.replace("IMAGE", images::BUSYBOX_IMAGE)).map(
            |output| output.assert_success().assert_stderr_contains(&EXPECTED_EXCHANGE_OUTPUT),
        );
    }
}

#[test]
fn cache_client_saves_and_restores_with_job_scoped_token() {
    let workflow = "on: push
jobs:
  first:
    runs-on: self-hosted
    steps:
    - run: mkdir store; head -c 140000000 /dev/urandom > store/big; sha256sum store/big > store/sum; echo \"<run step:$ACTIONS_RUNTIME_TOKEN>\"
    - uses: toolkit/script@v1
      with:
        script: |
          console.log(`<${await cache.restoreCache(['store'], 'deps-1')} ${await cache.saveCache(['store'], 'deps-1') > 0} ${await cache.saveCache(['store/sum'], 'sum') > 0}>`);
          (await import('node:fs')).writeFileSync(`${process.env.SANDBOX}/token`, process.env.ACTIONS_RUNTIME_TOKEN);
  second:
    needs: first
    runs-on: self-hosted
    steps:
    - uses: toolkit/script@v1
      with:
        script: |
          console.log(`<${await cache.restoreCache(['store'], 'deps-2', ['deps-'])}>`);
          process.env.ACTIONS_RUNTIME_TOKEN = (await import('node:fs')).readFileSync(`${process.env.SANDBOX}/token`, 'utf8');
          await artifact.listArtifacts().catch(error => console.log(error.message));
    - run: sha256sum -c store/sum";
    run_toolkit_workflow(workflow).map(|output| {
        output.assert_success().assert_stderr_contains(&[
            "<run step:>",
            "<undefined true true>",
            "<deps-1>",
            "does not carry this job's ACTIONS_RUNTIME_TOKEN",
        ])
    });
}

#[test]
fn oidc_token_request_fails_step_with_reason() {
    let workflow = "on: push
permissions: {id-token: write}
jobs:
  quiet: {runs-on: x, steps: [run: 'true']}
  asks: {runs-on: x, steps: [{uses: toolkit/script@v1, with: {script: 'await core.getIDToken(`pypi`).catch(() => {})'}}]}";
    run_toolkit_workflow(workflow).map(|output| {
        output
            .assert_exit_code(1)
            .assert_stderr_contains(&["warning: gridci issues no OIDC tokens", "[quiet] success"])
            .assert_stderr_contains(&["[asks] failure", "requested an OIDC token"])
    });
}
