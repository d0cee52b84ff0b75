//! Parses the `options` of a job's container or service, which use `docker create` syntax.

/// The options that take no value.
const BOOLEAN_FLAGS: &str =
    "init interactive no-healthcheck oom-kill-disable privileged publish-all read-only rm tty";
const SHORT_NAMES: [(char, &str); 12] = [
    ('e', "env"),
    ('h', "hostname"),
    ('i', "interactive"),
    ('l', "label"),
    ('m', "memory"),
    ('p', "publish"),
    ('P', "publish-all"),
    ('t', "tty"),
    ('u', "user"),
    ('v', "volume"),
    ('w', "workdir"),
    ('c', "cpu-shares"),
];

#[derive(Debug, thiserror::Error)]
pub enum OptionError {
    #[error("the container's options have an unclosed quote")]
    UnclosedQuote,
    #[error("'{0}' in the container's options is not an option")]
    NotAnOption(String),
    #[error("unknown container option {0}")]
    UnknownShortOption(String),
    #[error("the container option {0} needs a value")]
    MissingValue(String),
}

/// Returns the long name and the value of each option in `text`.
pub fn parse_options(text: &str) -> Result<Vec<(String, Option<String>)>, OptionError> {
    let mut arguments = shlex::split(text).ok_or(OptionError::UnclosedQuote)?.into_iter();
    let is_boolean_flag = |name: &str| BOOLEAN_FLAGS.split_whitespace().any(|flag| flag == name);
    let mut options = Vec::new();
    while let Some(argument) = arguments.next() {
        let (name, attached_value) = match argument.strip_prefix("--") {
            Some(long_option) => long_option
                .split_once('=')
                .map_or((long_option, None), |(name, value)| (name, Some(value))),
            None => {
                let letters = argument.strip_prefix('-');
                let mut letters =
                    letters.ok_or_else(|| OptionError::NotAnOption(argument.clone()))?.chars();
                loop {
                    let letter = letters.next();
                    let (_, name) = SHORT_NAMES
                        .into_iter()
                        .find(|short_option| Some(short_option.0) == letter)
                        .ok_or_else(|| OptionError::UnknownShortOption(argument.clone()))?;
                    if !is_boolean_flag(name) || letters.as_str().is_empty() {
                        let rest = letters.as_str().trim_start_matches('=');
                        break (name, Some(rest).filter(|rest| !rest.is_empty()));
                    }
                    options.push((name.to_owned(), None));
                }
            }
        };
        let name = if name == "net" { "network" } else { name };
        let value = match attached_value {
            None if !is_boolean_flag(name) => {
                Some(arguments.next().ok_or_else(|| OptionError::MissingValue(argument.clone()))?)
            }
            attached_value => attached_value.map(str::to_owned),
        };
        options.push((name.to_owned(), value));
    }
    Ok(options)
}

/// Returns true for `--gpus`, and for a `--device` that names a GPU's device file or CDI name.
pub fn is_gpu_option(name: &str, value: &str) -> bool {
    let prefixes = ["/dev/kfd", "/dev/dri", "/dev/nvidia", "nvidia.com/gpu", "amd.com/gpu"];
    name == "gpus" || (name == "device" && prefixes.iter().any(|prefix| value.starts_with(prefix)))
}
