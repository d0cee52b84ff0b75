pub mod clients;
pub mod fleet;
pub mod host;
pub mod join;
pub mod language;
pub mod local;
pub mod services;
pub mod site;
