//! Checks the members of a JSON object, and prints them the way TensorStore does.

use serde_json::{Map, Value};

use super::context;
use crate::error::{Error, ErrorKind, Result};
use crate::limits;

/// Whether members that have their default value are printed.
#[derive(Clone, Copy, PartialEq)]
pub enum Defaults {
    Omit,
    Print,
}

/// What a member may hold.
#[derive(Clone, Copy)]
pub enum Kind {
    Bool,
    Integer(i64, i64),
    Text,
    OneOf(&'static [&'static str]),
    /// An integer of at least this for each axis.
    Extents(i64),
    Object(&'static [Member]),
    /// A resource of this type in a context, or the name of one.
    Resource(&'static str),
    Checked(fn(&Value, Defaults) -> Result<Value>),
}

/// What it means that a member is not given. Values are JSON text.
#[derive(Clone, Copy)]
pub enum Absent {
    Unknown,
    Refused,
    /// It has this value, which is printed only with the defaults.
    Default(&'static str),
    /// It has this value, which is always printed.
    Filled(&'static str),
}

#[derive(Clone, Copy)]
pub struct Member(pub &'static str, pub Kind, pub Absent);

pub const COUNT: Kind = Kind::Integer(0, i64::MAX);

/// A member that is a context resource, and is named after its type.
pub const fn resource(name: &'static str) -> Member {
    Member(name, Kind::Resource(name), Absent::Unknown)
}

impl Kind {
    /// The value in its normal form.
    pub fn check(self, value: &Value, defaults: Defaults) -> Result<Value> {
        match self {
            Self::Bool => boolean(value).map(Value::from),
            Self::Integer(least, most) => integer(value, least, most).map(Value::from),
            Self::Text => text(value).map(Value::from),
            Self::OneOf(names) => match value.as_str() {
                Some(name) if names.contains(&name) => Ok(name.into()),
                _ => Err(expected(&format!("one of {names:?}"), value)),
            },
            Self::Extents(least) => {
                per_axis(value, |n| integer(n, least, (1 << 62) - 1)).map(Value::from)
            }
            Self::Object(table) => {
                let mut members = Members::new(value, defaults)?;
                members.check(table)?;
                members.finish()
            }
            Self::Resource(name) => context::check_resource(name, value, defaults),
            Self::Checked(check) => check(value, defaults),
        }
    }
}

/// An object whose members are taken one by one, and the normal form that is made of them.
pub struct Members<'a> {
    rest: Vec<(&'a str, &'a Value)>,
    pub printed: Map<String, Value>,
    pub defaults: Defaults,
}

impl<'a> Members<'a> {
    pub fn new(value: &'a Value, defaults: Defaults) -> Result<Self> {
        let object = (value.as_object()).ok_or_else(|| expected("an object", value))?;
        Ok(Self {
            rest: object.iter().map(|(k, v)| (k.as_str(), v)).collect(),
            printed: Map::new(),
            defaults,
        })
    }

    pub fn take<T>(
        &mut self,
        name: &str,
        parse: impl FnOnce(&'a Value) -> Result<T>,
    ) -> Result<Option<T>> {
        let position = self.rest.iter().position(|member| member.0 == name);
        let parsed = position.map(|position| parse(self.rest.remove(position).1));
        parsed.transpose().map_err(|error| in_member(error, name))
    }

    pub fn need<T>(&mut self, name: &str, parse: impl FnOnce(&'a Value) -> Result<T>) -> Result<T> {
        self.take(name, parse)?.ok_or_else(|| missing(name))
    }

    /// Refuses members that TensorStore knows and Shardpoint does not.
    pub fn refuse(&mut self, names: &[&str]) -> Result<()> {
        match self.rest.iter().find(|member| names.contains(&member.0)) {
            Some((name, _)) => Err(unsupported(&format!("the member {name:?}"))),
            None => Ok(()),
        }
    }

    pub fn print(&mut self, name: &str, value: impl Into<Value>) {
        self.printed.insert(name.to_owned(), value.into());
    }

    pub fn print_unless(&mut self, name: &str, value: Value, default: &Value) {
        if value != *default || self.defaults == Defaults::Print {
            self.print(name, value);
        }
    }

    /// Takes and prints the members of a table.
    pub fn check(&mut self, table: &[Member]) -> Result<()> {
        let defaults = self.defaults;
        let literal = |text| serde_json::from_str::<Value>(text).expect("the tables hold JSON");
        for &Member(name, kind, absent) in table {
            let given = self.take(name, |value| kind.check(value, defaults))?;
            let default = match (kind, absent) {
                (Kind::Resource(resource), _) => Some(resource.into()),
                (_, Absent::Default(text)) => Some(literal(text)),
                _ => None,
            };
            match (given, default, absent) {
                (given, Some(default), _) => {
                    self.print_unless(name, given.unwrap_or_else(|| default.clone()), &default);
                }
                (Some(value), ..) => self.print(name, value),
                (None, _, Absent::Filled(text)) => self.print(name, literal(text)),
                (None, _, Absent::Refused) => return Err(missing(name)),
                (None, ..) => {}
            }
        }
        Ok(())
    }

    /// Whether a member was printed as `true`.
    pub fn is_set(&self, name: &str) -> bool {
        self.printed.get(name) == Some(&Value::Bool(true))
    }

    pub fn take_rest(&mut self) -> Vec<(&'a str, &'a Value)> {
        std::mem::take(&mut self.rest)
    }

    /// The normal form, if every member was taken.
    pub fn finish(mut self) -> Result<Value> {
        match self.rest.first() {
            Some((name, _)) => Err(Error::invalid(format!("unknown member {name:?}"))),
            None => {
                self.printed.sort_keys();
                Ok(self.printed.into())
            }
        }
    }
}

pub fn in_member(error: Error, name: &str) -> Error {
    error.within(format_args!("in {name:?}"))
}

pub fn missing(name: &str) -> Error {
    Error::invalid(format!("the member {name:?} is missing"))
}

pub fn unsupported(what: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("{what} is not supported"))
}

pub fn expected(what: &str, found: &Value) -> Error {
    Error::invalid(format!(
        "expected {what}, but found {:.200}",
        found.to_string()
    ))
}

pub fn boolean(value: &Value) -> Result<bool> {
    (value.as_bool()).ok_or_else(|| expected("true or false", value))
}

pub fn text(value: &Value) -> Result<&str> {
    value.as_str().ok_or_else(|| expected("a string", value))
}

pub fn list(value: &Value) -> Result<&[Value]> {
    let items = value.as_array().map(Vec::as_slice);
    items.ok_or_else(|| expected("a list", value))
}

/// A whole number, which tools that reprint JSON may have written as `3.0`.
pub fn whole(value: &Value) -> Option<i128> {
    let float = || value.as_f64().filter(|f| f.fract() == 0.0);
    (value.as_number()?.as_i128()).or_else(|| float().map(|f| f as i128))
}

pub fn integer(value: &Value, least: i64, most: i64) -> Result<i64> {
    match whole(value) {
        Some(n) if (least.into()..=most.into()).contains(&n) => Ok(n as i64),
        _ if most >= 1 << 61 && least >= 0 => {
            Err(expected(&format!("an integer of at least {least}"), value))
        }
        _ => Err(expected(
            &format!("an integer from {least} to {most}"),
            value,
        )),
    }
}

pub fn rank(value: &Value) -> Result<usize> {
    integer(value, 0, limits::MAX_RANK as i64).map(|rank| rank as usize)
}

pub fn per_axis<'a, T>(value: &'a Value, item: impl Fn(&'a Value) -> Result<T>) -> Result<Vec<T>> {
    limits::check_rank(list(value)?.len())?;
    list(value)?.iter().map(item).collect()
}

/// The numbers of a list that was checked as [`Kind::Extents`].
pub fn extents(value: &Value) -> Option<Vec<usize>> {
    let items = value.as_array()?.iter();
    items.map(|n| n.as_u64().map(|n| n as usize)).collect()
}

/// Makes `known` the value that two members give, which must then be the same.
pub fn agree<T: PartialEq + std::fmt::Display>(
    what: &str,
    known: &mut Option<T>,
    other: Option<T>,
) -> Result<()> {
    match (&known, other) {
        (Some(a), Some(b)) if *a != b => Err(Error::invalid(format!(
            "the {what} is given as both {a} and {b}"
        ))),
        (None, other) => {
            *known = other;
            Ok(())
        }
        _ => Ok(()),
    }
}
