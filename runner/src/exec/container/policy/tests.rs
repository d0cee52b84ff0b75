//! Tests of the container option policy.

use super::*;

fn apply_policy(rules: &ContainerConfig, options: &str) -> Result<ApprovedOptions> {
    let inherited_env = Env::from([("TZ".into(), "UTC".into())]);
    let mut policy = Policy {
        rules,
        inherited_env: &inherited_env,
        volume_prefix: Some("repository-".into()),
        workspace: Path::new("/job"),
        should_restrict_gpus: true,
        log_messages: Vec::new(),
    };
    policy.check_options(options, [])
}

#[test]
fn common_options_are_allowed_and_normalized() {
    let options = "-it --user root --gpus all -eA=b -e TZ -e GRIDCI_TOKEN --device /dev/kfd -v ccache:/c -p 80 --health-cmd 'a b'";
    let expected = "--interactive --tty --user=root --env=A=b --env=TZ=UTC \
                        --volume=repository-ccache:/c --publish=127.0.0.1::80 --health-cmd=a b";
    assert_eq!(
        apply_policy(&ContainerConfig::default(), options).unwrap().arguments.join(" "),
        expected
    );
}

#[test]
fn last_entrypoint_is_returned_separately() {
    let text = "--entrypoint sh --init --entrypoint=/bin/a=b";
    let options = apply_policy(&ContainerConfig::default(), text).unwrap();
    assert_eq!(options.entrypoint.as_deref(), Some("/bin/a=b"));
    assert_eq!(options.arguments, ["--init"]);
}

#[test]
fn host_access_requires_allow_rule() {
    let host_access_options = [
        "--privileged",
        "--privileged=true",
        "--pid host",
        "--net=host",
        "--cap-add SYS_ADMIN",
        "--device /dev/sda",
        "-v /etc:/e",
        "-itv/job/../etc:/e",
        "--mount type=bind,src=/,dst=/h",
        "--env-file /etc/shadow",
        "--volumes-from other",
    ];
    for options in host_access_options {
        assert!(
            matches!(
                apply_policy(&ContainerConfig::default(), options),
                Err(PolicyError::NotAllowed(_))
            ),
            "{options}"
        );
    }
    assert!(matches!(
        apply_policy(&ContainerConfig::default(), "--init other-image"),
        Err(PolicyError::InvalidOption(OptionError::NotAnOption(_)))
    ));
}

#[test]
fn deny_rules_take_precedence_and_restricted_paths_require_exact_rule() {
    let parse_pattern = |text: &str| Pattern::try_from(text.to_owned()).unwrap();
    let rules = ContainerConfig {
        allow_options: vec![parse_pattern("--cap-add")],
        deny_options: vec![parse_pattern("--cap-add=SYS_ADMIN"), parse_pattern("--gpus")],
        allow_mounts: vec!["/".into()],
        deny_mounts: vec!["/usr/share".into()],
        ..ContainerConfig::default()
    };
    assert_eq!(
        apply_policy(&rules, "--cap-add NET_RAW -v /etc:/e:ro").unwrap().arguments.join(" "),
        "--cap-add=NET_RAW --volume=/etc:/e:ro"
    );
    for options in ["--cap-add sys_admin", "--gpus all", "-v /usr/share/doc:/d", "-v /usr:/u"] {
        assert!(matches!(apply_policy(&rules, options), Err(PolicyError::Denied(_))), "{options}");
    }
    for options in ["-v /var/run/docker.sock:/s", "-v /run:/r", "-v /dev:/d"] {
        assert!(
            matches!(apply_policy(&rules, options), Err(PolicyError::NotAllowed(_))),
            "{options}"
        );
    }
}
