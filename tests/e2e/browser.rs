//! Tests the web UI in Chromium.

use crate::support::{Browser, Cluster, Sandbox, has_program, wait_until};

const MATRIX_WORKFLOW: &str = r#"name: <img src=x onerror=alert(1)>
on: push
jobs:
  test:
    runs-on: self-hosted
    strategy: {fail-fast: false, matrix: {cc: [gcc, <i>clang], n: [1, 2]}}
    env: {CELL: '${{ matrix.cc }}-${{ matrix.n }}'}
    steps:
    - run: |
        printf '\033[31m<b>red</b>\033[0m\n::group::Folded\nhidden\n::endgroup::\n'; seq 20000
        until [ -e $SANDBOX/go ]; do sleep 0.05; done; echo later
        printf '<script>alert(2)</script>\n\n[x](javascript:alert(3)) ![y](http://elsewhere.invalid/y) **bold**' > $GITHUB_STEP_SUMMARY
        [ "$CELL" != gcc-1 ] || sleep 1
        [ "$CELL" != gcc-2 -o -e $SANDBOX/mended ] || { echo 'lib.c:7:1: error: <u>planted</u>'; seq 9000; exit 1; }
    - run: |
        mkdir site; echo 'document.body.append("script ran")' > site/a.js
        echo '<body><script src=a.js></script><script>try { document.cookie } catch { document.body.append(", no cookie") }
          fetch("/api/runs", {credentials: "include"}).then(r => r.text(), () => document.body.append(", no pages"))</script>' > site/index.html
    - {uses: actions/upload-artifact@v4, with: {name: 'docs & ${{ strategy.job-index }}', path: site}}
"#;

#[test]
fn web_ui_supports_sign_in_live_updates_sorting_downloads_and_rerun() {
    if !has_program("chromedriver") {
        return;
    }
    let cluster = Cluster::start(Sandbox::new(MATRIX_WORKFLOW), "");
    cluster.sandbox.run_shell("git checkout -qb '<svg/onload=alert(4)>'");
    let (_runner, browser) =
        (cluster.start_runner("host", "", &["--slots=4"]), Browser::start(&cluster.sandbox));
    let open_page = |path: &str| browser.open_url(&format!("{}{path}", cluster.url));
    cluster.submit_run(&[]);
    open_page("/sign-in");
    browser.enter_text("#token", &cluster.admin_token);
    browser.click("#run-1");
    browser.wait_for_text("#result", "running");
    browser.wait_for_text("main", "<svg/onload=alert(4)>");
    browser.click("#to-1");
    browser.wait_for_text("#lines", "20000");
    open_page("/fleet");
    browser.wait_for_text(".host", "test (<i>clang, 2)");

    open_page("/runs/1");
    browser.enter_text("#jobs-by-4", "");
    cluster.sandbox.write_file("go", "");
    browser.wait_for_text("#result", "failure");
    assert!(
        browser.get_texts("#jobs tbody tr")[0].starts_with("test (gcc, 1)"),
        "live updates must preserve the sort order"
    );
    browser.click("#jobs-by-4");
    assert!(browser.get_texts("#jobs tbody tr")[3].starts_with("test (gcc, 1)"));
    browser.wait_for_text(".cause h2", "fails only with cc=gcc and n=2");

    browser.click(".cause .jump");
    browser.wait_for_text(".line[aria-current]", "lib.c:7:1: error: <u>planted</u>");
    assert!(
        browser.get_texts(".line").len() < 3000,
        "the page must render only a window of the log"
    );
    browser.click("a[href='#L1']");
    browser.wait_for_text(".ansi-1", "<b>red</b>");
    assert_eq!(browser.evaluate_script("document.querySelector('#lines details').open"), false);
    browser.wait_for_text(".summary", "<script>alert(2)</script>");
    assert_eq!(browser.evaluate_script("document.querySelectorAll('main :is(img, script, i, u, svg[onload], [href^=javascript])').length"), 0);

    cluster.sandbox.write_file("mended", "");
    browser.click("#rerun");
    browser.wait_for_text("#result", "success");
    browser.click("#to-5");
    browser.wait_for_text(".attempts", "Attempt 1");
    browser.enter_text("#log input", "HIDDEN");
    browser.wait_for_text(".line[aria-current]", "hidden");
    browser.click(".artifact");
    wait_until("the artifact is downloaded", || {
        cluster.sandbox.get_path("downloads/docs & 1.zip").exists()
    });

    open_page("/runs/1");
    browser.click("h1 a");
    browser.wait_for_text(".findings", "test (gcc, 2) has both failed and passed");
    open_page("/compare?before=1&after=1");
    browser.wait_for_text("#changes", "test (<i>clang, 1)");
    open_page("/fleet");
    browser.click("#drain-1");
    browser.wait_for_text(".host h2", "drained");
    assert_eq!(browser.drain_errors(&cluster.url), [""; 0]);

    open_page("/runs/1");
    browser.click(".preview");
    browser.wait_for_text("body", "script ran, no cookie");
    browser.wait_for_text("body", "no pages");

    let report_path = cluster.sandbox.write_file(
        "run.html",
        cluster.sandbox.run_gridci(&["report", "1"]).assert_success().stdout,
    );
    browser.drain_errors("");
    browser.open_url(&format!("file://{report_path}"));
    browser.click("#jobs-by-4");
    browser.wait_for_text("[aria-sort]", "Run time");
    assert_eq!(browser.drain_errors("nowhere"), [""; 0]);
}
