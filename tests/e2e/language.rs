//! Tests `gridci check` and `gridci plan`.

use crate::support::{Sandbox, WORKFLOW, get_project_path, run_command};

#[test]
fn check_reports_every_error_with_line_number() {
    let workflow = "on: [push, pull-request]
jobs:
  build:
    runs-on: x
    needs: biuld
    steps:
      - run: echo ${{ matrx.os }}
      - uses: actions/checkout
";
    let expected = "\
.github/workflows/ci.yml:1:12: unknown event 'pull-request'; did you mean 'pull_request'?
 1 | on: [push, pull-request]
   |            ^
.github/workflows/ci.yml:3:3: a workflow needs at least one job without 'needs'
 3 |   build:
   |   ^
.github/workflows/ci.yml:5:12: job 'build' needs the unknown job 'biuld'; did you mean 'build'?
 5 |     needs: biuld
   |            ^
.github/workflows/ci.yml:7:14: 'matrx' is not a context that is available here; did you mean 'matrix'?
 7 |       - run: echo ${{ matrx.os }}
   |              ^
.github/workflows/ci.yml:8:15: expected owner/repository[/path]@ref, ./path or docker://image, found 'actions/checkout'
 8 |       - uses: actions/checkout
   |               ^
1 file: 5 errors, 0 warnings
";
    assert_eq!(
        Sandbox::new(workflow)
            .run_gridci(&["check", ".github/workflows"])
            .assert_exit_code(1)
            .stderr,
        expected
    );
}

#[test]
fn bundled_workflows_are_valid() {
    run_command(
        Sandbox::new("").build_gridci_command(&["check"]).arg(get_project_path("workflows")),
    )
    .assert_success()
    .assert_stderr_contains(&["0 errors, 0 warnings"]);
}

#[test]
fn plan_is_independent_of_encoding_and_line_endings() {
    let original_text =
        include_str!("../workflows/matrix-60.yml").replace("gcc", "компилятор-編譯器");
    let sandbox = Sandbox::new(&original_text);
    let get_plan =
        || sandbox.run_gridci(&["plan", WORKFLOW, "--json"]).assert_success().parse_json();
    let expected = get_plan();
    assert_eq!(
        expected["jobs"][0]["name"],
        "build (x86, linux.builder, 3.8, 11.8.0, компилятор-編譯器)"
    );
    let utf16_bytes =
        format!("\u{feff}{original_text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let text_variants = [
        format!("\u{feff}{original_text}"),
        original_text.replace('\n', "\r\n"),
        original_text.replace('\n', "  \n"),
        format!("---\n# 标题\n\n{original_text}\n\n"),
    ];
    for variant in text_variants.map(String::into_bytes).into_iter().chain([utf16_bytes]) {
        sandbox.write_file(&format!("repo/{WORKFLOW}"), variant);
        assert_eq!(get_plan(), expected);
    }
}

#[test]
fn tuning_file_check_is_independent_of_bom_and_line_endings() {
    let sandbox = Sandbox::with_job("steps: [run: 'true']");
    let original_text = "# 调整\nworkflows:\n  ci.yml:\n    jobs:\n      test:\n        gpus: 2\n";
    for variant in [
        original_text.to_owned(),
        format!("\u{feff}{original_text}"),
        original_text.replace('\n', " \r\n"),
    ] {
        sandbox.write_file("repo/.github/gridci.yml", &variant);
        sandbox.run_workflow(&[]).assert_exit_code(1).assert_stderr_contains(&["lacks gpus=2"]);
        sandbox.write_file("repo/.github/gridci.yml", variant.replace("ci.yml", "cd.yml"));
        sandbox
            .run_gridci(&["check", ".github/gridci.yml"])
            .assert_exit_code(1)
            .assert_stderr_contains(&["gridci.yml:3:3: there is no workflow 'cd.yml'"]);
    }
}

#[test]
fn workflow_exceeding_limit_is_rejected_with_bounded_memory() {
    let build_workflow =
        |keys: &str| format!("on: [push, workflow_call]\njobs:\n  a:\n    {keys}\n");
    let build_matrix_workflow =
        |axes: &str| build_workflow(&format!("runs-on: x\n    strategy: {{matrix: {{{axes}}}}}"));
    let alias_bomb: String = (1..30)
        .map(|level| format!(", k{level}: &k{level} [*k{0}, *k{0}, *k{0}]", level - 1))
        .collect();
    let million_cell_axes: String =
        (0..6).map(|axis| format!("a{axis}: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9], ")).collect();
    let cases = [
        (build_matrix_workflow(&format!("k0: &k0 [x]{alias_bomb}")), "YAML nodes"),
        (
            build_matrix_workflow(&format!("a: {}{}", "[".repeat(60), "]".repeat(60))),
            "limit of 50 levels",
        ),
        (
            build_workflow(&format!(
                "runs-on: x\n    if: {}1{}",
                "(".repeat(9000),
                ")".repeat(9000)
            )),
            "limit of 50 levels",
        ),
        (
            build_matrix_workflow(&million_cell_axes),
            "1000000 combinations; the limit is 10000 cells",
        ),
        (
            build_matrix_workflow(&format!(
                "a: [{}], b: [{}]",
                "x".repeat(500_000),
                "1, ".repeat(9000)
            )),
            "48 MiB",
        ),
        (build_workflow("uses: ./.github/workflows/ci.yml"), "recursive"),
        (build_workflow("runs-on: x") + &"#".repeat(1 << 20), "limit of 1048576 characters"),
    ];
    let sandbox = Sandbox::new("");
    for (workflow, expected_error) in cases {
        sandbox.write_file(&format!("repo/{WORKFLOW}"), workflow);
        let ulimit_arguments = [
            "-c",
            "ulimit -d 100000; exec \"$@\"",
            "-",
            env!("CARGO_BIN_EXE_gridci"),
            "plan",
            WORKFLOW,
        ];
        run_command(sandbox.build_command("bash").args(ulimit_arguments))
            .assert_exit_code(2)
            .assert_stderr_contains(&[expected_error]);
    }
}
