//! Tests GPU discovery through `gridci gpus`.

use serde_json::{Value, json};

use crate::support::{Sandbox, get_project_path, run_command};

fn collect_field(gpus: &Value, name: &str) -> Value {
    gpus.as_array().unwrap().iter().map(|gpu| gpu[name].clone()).collect()
}

#[test]
fn host_without_gpus_lists_none_and_succeeds() {
    let sandbox = Sandbox::new("");
    assert_eq!(sandbox.run_gridci(&["gpus", "--json"]).assert_success().parse_json(), json!([]));
    sandbox.run_gridci(&["gpus"]).assert_success().assert_stderr_contains(&["no GPU"]);
    sandbox
        .run_gridci(&["gpus", "--sysfs=."])
        .assert_exit_code(2)
        .assert_stderr_contains(&["not a KFD topology"]);
}

#[test]
fn nvml_discovery_lists_gpus_links_and_mig_instances() {
    let sandbox = Sandbox::new("");
    sandbox.add_fake_gpus(7);
    // GPUs 0 and 1 share an NVLink bridge, 2 and 3 are on an NVSwitch, 4 is partitioned with MIG, 5
    // denies access, and 6 is lost.
    let attributes = [
        ("0/links", "17 17"),
        ("1/links", "16 16"),
        ("2/links", "200"),
        ("3/links", "201"),
        ("3/capability", "100"),
        ("4/mig", "1"),
        ("4/0/uuid", "MIG-a"),
        ("4/0/total_mib", "9984"),
        ("4/2/uuid", "MIG-b"),
        ("5/error", "4"),
        ("6/error", "15"),
    ];
    attributes
        .into_iter()
        .for_each(|(name, value)| drop(sandbox.write_file(&format!("nvml/{name}"), value)));

    let gpus = sandbox
        .run_gridci(&["gpus", "--json"])
        .assert_success()
        .assert_stderr_contains(&["GPU 6 is not offered"])
        .assert_output_excludes("GPU 5")
        .parse_json();
    assert_eq!(
        collect_field(&gpus, "id"),
        json!(["GPU-0", "GPU-1", "GPU-2", "GPU-3", "MIG-a", "MIG-b"])
    );
    assert_eq!(
        collect_field(&gpus, "links"),
        json!([["GPU-1"], ["GPU-0"], ["GPU-3"], ["GPU-2"], [], []])
    );
    assert_eq!(
        collect_field(&gpus, "arch"),
        json!(["sm_90", "sm_90", "sm_90", "sm_100", "sm_90", "sm_90"])
    );
    assert_eq!(collect_field(&gpus, "memory_mib"), json!([81559, 81559, 81559, 81559, 9984, null]));
    assert_eq!(
        [&gpus[0]["cuda"], &gpus[0]["devices"][0], &gpus[4]["card"]],
        ["12.8", "/dev/nvidia7", "GPU-4"]
    );

    let visible_gpus = run_command(
        sandbox.build_gridci_command(&["gpus", "--json"]).env("CUDA_VISIBLE_DEVICES", "1,MIG-b"),
    )
    .parse_json();
    assert_eq!(
        (collect_field(&visible_gpus, "id"), collect_field(&visible_gpus, "links")),
        (json!(["GPU-1", "MIG-b"]), json!([[], []]))
    );

    sandbox.write_file("nvml/error", "18");
    let driver_error_output = sandbox
        .run_gridci(&["gpus", "--json"])
        .assert_success()
        .assert_stderr_contains(&["driver is installed, but NVML cannot be initialized"]);
    assert_eq!(driver_error_output.parse_json(), json!([]));
}

#[test]
fn kfd_discovery_lists_gpus_and_partitions_in_node_order() {
    let sandbox = Sandbox::new("");
    let write_node = |number: u32, extra_properties: &str| {
        sandbox.write_file(
            &format!("kfd/nodes/{number}/properties"),
            format!("simd_count 80\ndrm_render_minor {}\n{extra_properties}", 128 + number),
        )
    };
    sandbox.write_file("kfd/nodes/0/properties", "simd_count 0\n");
    write_node(2, "unique_id 18446744073709551615\ngfx_target_version 90010\nlocation_id 256\n");
    write_node(9, "unique_id 171\ngfx_target_version 90402\nlocation_id 512\n");
    write_node(10, "unique_id 171\ngfx_target_version 90402\nlocation_id 268435968\n");
    write_node(11, "unique_id 0\ngfx_target_version 110000\nlocation_id 768\n");
    sandbox.write_file(
        "kfd/nodes/2/mem_banks/0/properties",
        "heap_type 1\nsize_in_bytes 68719476736\n",
    );
    sandbox.write_file(
        "kfd/nodes/2/mem_banks/1/properties",
        "heap_type 0\nsize_in_bytes 1073741824\n",
    );
    sandbox.write_file("kfd/nodes/2/io_links/0/properties", "type 11\nnode_to 9\n");
    sandbox.write_file("kfd/nodes/2/io_links/1/properties", "type 2\nnode_to 11\n");
    let build_list_command = || sandbox.build_gridci_command(&["gpus", "--json", "--sysfs=../kfd"]);

    let gpus = run_command(
        build_list_command().env_remove("ROCR_VISIBLE_DEVICES").env_remove("CUDA_VISIBLE_DEVICES"),
    )
    .parse_json();
    let ids =
        ["GPU-ffffffffffffffff", "GPU-00000000000000ab:0", "GPU-00000000000000ab:1", "AMD-139"];
    assert_eq!(collect_field(&gpus, "id"), json!(ids));
    assert_eq!(collect_field(&gpus, "arch"), json!(["gfx90a", "gfx942", "gfx942", "gfx1100"]));
    assert_eq!(collect_field(&gpus, "memory_mib"), json!([65536, null, null, null]));
    assert_eq!(
        (collect_field(&gpus, "index"), &gpus[0]["links"]),
        (json!([null, 1, 2, 3]), &json!([ids[1]]))
    );

    let visible_gpus = run_command(
        build_list_command().env("ROCR_VISIBLE_DEVICES", "2").env("CUDA_VISIBLE_DEVICES", "2"),
    )
    .parse_json();
    assert_eq!(collect_field(&visible_gpus, "id"), json!([ids[2]]));
}

#[test]
fn invalid_gpu_list_is_rejected_with_file_name_and_cause() {
    let sandbox = Sandbox::with_job("steps: [run: 'true']");
    let cases = [
        ("{}", "expected a list"),
        (r#"[{"vendor": "intel", "id": "a"}]"#, "nvidia or amd"),
        (r#"[{"vendor": "amd", "id": "a,b"}]"#, "needs an id"),
        (
            r#"[{"vendor": "amd", "id": "a"}, {"vendor": "AMD", "id": "a"}]"#,
            "two GPUs have the id a",
        ),
    ];
    for (list, expected_error) in cases {
        sandbox
            .run_workflow(&["--gpus", &sandbox.write_file("gpus.json", list)])
            .assert_exit_code(2)
            .assert_stderr_contains(&["gpus.json", expected_error]);
    }
}

/// `SOURCES.md` has one table per topology tree. The first columns are index, node, render minor
/// and UUID.
#[test]
#[ignore = "needs ../shared"]
fn real_kfd_trees_match_documented_devices() {
    let kfd_directory = get_project_path("../shared/facts/kfd");
    let sources = std::fs::read_to_string(kfd_directory.join("SOURCES.md")).unwrap();
    let trees = [
        ("mi210-8gpu", json!("gfx90a"), 3),
        ("mi308-partitioned", json!("gfx942"), 0),
        ("vega10-old-kernel", json!(null), 0),
    ];
    for (tree, arch, link_count) in trees {
        let section = sources.split("\n## ").find(|section| section.starts_with(tree)).unwrap();
        let rows = section.lines().filter(|line| line.contains("| GPU-"));
        let rows: Vec<Vec<_>> =
            rows.map(|row| row.trim_matches('|').split('|').map(str::trim).collect()).collect();
        let sandbox = Sandbox::new("");
        let mut list_command = sandbox.build_gridci_command(&["gpus", "--json", "--sysfs"]);
        let gpus = run_command(
            list_command
                .arg(kfd_directory.join(tree))
                .env_remove("ROCR_VISIBLE_DEVICES")
                .env_remove("CUDA_VISIBLE_DEVICES"),
        )
        .parse_json();
        assert_eq!(gpus.as_array().unwrap().len(), rows.len());
        for (gpu, row) in gpus.as_array().unwrap().iter().zip(rows) {
            let id = if row.len() == 7 { format!("{}:{}", row[3], row[5]) } else { row[3].into() };
            let memory = row.last().unwrap().parse::<u64>().ok().map(|bytes| bytes >> 20);
            assert_eq!(
                [&gpu["id"], &gpu["arch"], &gpu["memory_mib"]],
                [&json!(id), &arch, &json!(memory)]
            );
            assert_eq!(gpu["devices"], json!([format!("/dev/dri/renderD{}", row[2])]));
            assert!(!row[4].contains(':') || gpu["pci"] == row[4]);
            assert_eq!(gpu["links"].as_array().unwrap().len(), link_count);
        }
    }
}
