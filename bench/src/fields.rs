//! Field-by-field parsing of a JSON object.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde_json::Value;

/// The fields of a JSON object that have not been parsed yet.
#[derive(Default)]
pub(crate) struct Fields {
    pub remaining: BTreeMap<String, Value>,
    /// Each name that was requested, for the error about an unknown one.
    pub known: Vec<&'static str>,
}

impl Fields {
    pub fn take_optional<T: DeserializeOwned>(&mut self, name: &'static str) -> Result<Option<T>> {
        self.known.push(name);
        let value = self.remaining.remove(name).unwrap_or_default();
        serde_json::from_value(value).with_context(|| format!("field `{name}`"))
    }

    pub fn take_required<T: DeserializeOwned>(&mut self, name: &'static str) -> Result<T> {
        self.take_optional(name)?.with_context(|| format!("missing field `{name}`"))
    }
}
