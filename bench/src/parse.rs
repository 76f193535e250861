//! Parsing a case from JSON, with errors that name the case and the field.

use std::fmt;

use anyhow::{Context, Result, bail};
use itertools::Itertools;
use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::case::{Case, CaseKind};
use crate::convolution::ConvolutionCase;
use crate::fields::Fields;

impl Fields {
    /// Reads a list of steps, which may start with NumPy's marker `"einsum_path"`.
    fn take_path(&mut self) -> Result<Option<Vec<Vec<usize>>>> {
        if let Some(Value::Array(steps)) = self.remaining.get_mut("path")
            && steps.first().is_some_and(|first| first == "einsum_path")
        {
            steps.remove(0);
        }
        self.take_optional("path")
    }

    fn parse_case(mut self, name: String) -> Result<Case> {
        let (mut path, mut variants) = (None, None);
        let kind = if self.remaining.contains_key("expr") {
            (path, variants) = (self.take_path()?, self.take_optional("variants")?);
            CaseKind::Einsum {
                expr: self.take_required("expr")?,
                shapes: self.take_required("shapes")?,
            }
        } else if self.remaining.contains_key("inputs") {
            path = self.take_path()?;
            CaseKind::Network {
                inputs: self.take_required("inputs")?,
                output: self.take_required("output")?,
                sizes: self.take_required("sizes")?,
            }
        } else if self.remaining.contains_key("op") {
            CaseKind::Convolution(ConvolutionCase::parse(&mut self)?)
        } else {
            let names = self.remaining.keys().map(|name| format!(", `{name}`")).join("");
            bail!("expected a field `expr`, `inputs` or `op`, but there is only `name`{names}");
        };
        let (dtype, offset) = (self.take_optional("dtype")?, self.take_optional("offset")?);
        // An annotation for the list's readers.
        self.take_optional::<f64>("multiply_adds")?;
        if let Some(unknown) = self.remaining.keys().next() {
            bail!("unknown field `{unknown}`, expected one of `{}`", self.known.join("`, `"));
        }
        let dtype = match kind {
            CaseKind::Convolution(_) => dtype.unwrap_or_default(),
            _ => {
                dtype.filter(|dtype: &String| !dtype.is_empty()).context("missing field `dtype`")?
            }
        };
        Ok(Case { name, dtype, kind, path, offset, variants: variants.unwrap_or_default() })
    }
}

impl<'de> Deserialize<'de> for Case {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(CaseVisitor)
    }
}

struct CaseVisitor;

impl<'de> Visitor<'de> for CaseVisitor {
    type Value = Case;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a case, as a JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Case, A::Error> {
        let mut fields = Fields::default();
        while let Some((name, value)) = map.next_entry::<String, Value>()? {
            if fields.remaining.insert(name.clone(), value).is_some() {
                return Err(de::Error::custom(format_args!("duplicate field `{name}`")));
            }
        }
        let case = fields.take_required::<String>("name").and_then(|name| {
            fields.parse_case(name.clone()).with_context(|| format!("case {name:?}"))
        });
        case.map_err(|error| de::Error::custom(format_args!("{error:#}")))
    }
}
