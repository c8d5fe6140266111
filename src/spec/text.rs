//! JSON as Python writes it, which is where specs and other tools' metadata come from.

use serde_json::Value;

use crate::error::{Error, ErrorKind, Result};

/// `NaN`, `Infinity` and `-Infinity` become strings, which is how Zarr spells them.
pub fn parse(bytes: &[u8]) -> Result<Value> {
    parse_quoting(bytes, "", is_non_finite)
}

pub fn is_non_finite(word: &str) -> bool {
    matches!(word, "NaN" | "Infinity" | "-Infinity")
}

/// Each bare word or number that `is_quoted` becomes a string, with `mark` in front.
pub fn parse_quoting(bytes: &[u8], mark: &str, is_quoted: fn(&str) -> bool) -> Result<Value> {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    serde_json::from_str(&quote(&text, mark, is_quoted))
        .map_err(|cause| Error::caused(ErrorKind::InvalidInput, "it is not valid JSON", cause))
}

fn quote(mut text: &str, mark: &str, is_quoted: fn(&str) -> bool) -> String {
    let mut quoted = String::with_capacity(text.len());
    let (mut in_string, mut is_escaped) = (false, false);
    let is_in_word = |c: char| c.is_ascii_alphanumeric() || "+-.".contains(c);
    while let Some(next) = text.chars().next() {
        if !in_string && is_in_word(next) {
            let word;
            (word, text) = text.split_at(text.find(|c| !is_in_word(c)).unwrap_or(text.len()));
            match is_quoted(word) {
                true => quoted.extend(["\"", mark, word, "\""]),
                false => quoted.push_str(word),
            }
            continue;
        }
        in_string ^= next == '"' && !is_escaped;
        is_escaped = in_string && next == '\\' && !is_escaped;
        quoted.push(next);
        text = &text[next.len_utf8()..];
    }
    quoted
}

/// Gives a type with `from_json` and `to_json` the traits that follow from those.
macro_rules! json_traits {
    ($name:ty) => {
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                self.to_json().serialize(serializer)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let json = serde_json::Value::deserialize(deserializer)?;
                Self::from_json(&json).map_err(serde::de::Error::custom)
            }
        }

        /// Takes JSON. A spec or a store may also be a URL.
        impl std::str::FromStr for $name {
            type Err = crate::Error;

            fn from_str(text: &str) -> Result<Self> {
                Self::from_json(&crate::spec::text::parse_or_url(text)?)
            }
        }

        /// Prints JSON.
        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.to_json().fmt(f)
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                write!(
                    f,
                    "{}({})",
                    stringify!($name),
                    crate::spec::text::redact(self.to_json())
                )
            }
        }
    };
}
pub(super) use json_traits;

/// Hides credentials, for a log.
pub fn redact(mut json: Value) -> Value {
    for (name, value) in json.as_object_mut().into_iter().flatten() {
        let is_secret = name.contains("credentials") && value.is_object();
        *value = if is_secret {
            "<hidden>".into()
        } else {
            redact(value.take())
        };
    }
    json
}

/// A URL needs no quotes around it.
pub fn parse_or_url(text: &str) -> Result<Value> {
    match crate::store::stores::split_url(text.trim()) {
        Some(_) => Ok(text.trim().into()),
        _ => parse(text.as_bytes()),
    }
}
