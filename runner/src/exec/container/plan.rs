//! The job container and the service containers that a workflow defines for a job.

use gridci_lang::Value;

use super::engine::RegistryLogin;
use super::policy::{ApprovedOptions, Policy, PolicyError};

/// The evaluated `container` and `services` of a job.
pub struct ContainerPlan {
    pub(super) job: Option<ContainerDefinition>,
    pub(super) services: Vec<(String, ContainerDefinition)>,
}

/// One container as the workflow defines it.
pub(super) struct ContainerDefinition {
    pub image: String,
    pub login: Option<RegistryLogin>,
    pub settings: Value,
}

impl ContainerDefinition {
    /// Returns `None` if `settings` names no image.
    fn new(settings: &Value) -> Option<Self> {
        let image =
            if settings.is_primitive() { settings } else { settings.get("image") }.to_string();
        let get_credential = |key| {
            Some(settings.get("credentials").get(key).to_string()).filter(|text| !text.is_empty())
        };
        let login = get_credential("username")
            .zip(get_credential("password"))
            .map(|(username, password)| RegistryLogin { username, password });
        (!image.trim_start_matches("docker://").is_empty()).then(|| Self {
            image,
            login,
            settings: settings.clone(),
        })
    }

    /// Validates the container's options and volumes with `policy`.
    pub fn check_options(&self, policy: &mut Policy) -> Result<ApprovedOptions, PolicyError> {
        policy.check_options(&self.settings.get("options").to_text(), self.get_strings("volumes"))
    }

    pub fn get_strings(&self, key: &str) -> impl Iterator<Item = String> {
        self.settings.get(key).items().iter().map(Value::to_string)
    }
}

impl ContainerPlan {
    pub fn new(container: &Value, services: &Value) -> Self {
        let services = services.entries().filter_map(|(name, service)| {
            Some((name.to_owned(), ContainerDefinition::new(service)?))
        });
        Self { job: ContainerDefinition::new(container), services: services.collect() }
    }

    pub fn is_empty(&self) -> bool {
        self.job.is_none() && self.services.is_empty()
    }

    pub(super) fn iter_definitions(&self) -> impl Iterator<Item = &ContainerDefinition> {
        self.job.iter().chain(self.services.iter().map(|(_, service)| service))
    }

    pub fn has_job_container(&self) -> bool {
        self.job.is_some()
    }

    pub fn iter_passwords(&self) -> impl Iterator<Item = &str> {
        self.iter_definitions()
            .filter_map(|definition| Some(definition.login.as_ref()?.password.as_str()))
    }
}
