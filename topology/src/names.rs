//! Expands lists of names with ranges, such as `node[01-04,09]/gpu[0-7]`. The syntax is that of
//! Slurm's hostlists.
//!
//! The existing hostlist crates either sort the names or set no limit on their number. Here the
//! order matters, because it pairs the ends of links, and a mistyped range must be refused before
//! it is expanded.

use std::fmt;

use itertools::{Itertools, iproduct};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::MAX_DEVICES;
use crate::error::{Error, Result, quoted, refuse};

const MAX_NAME_BYTES: usize = 255;

/// A list of names as it was written, before its ranges are expanded.
#[derive(Clone, Debug, Default)]
pub(crate) struct Names {
    text: String,
    /// The memory address of the list in the parsed text, for error messages. The RON parser offers
    /// no other way to find a value's position.
    address: Option<usize>,
}

impl Names {
    /// Returns the `count` names `prefix0`, `prefix1` and so on.
    pub fn numbered(prefix: &str, count: usize) -> Self {
        match count {
            0 => Self::default(),
            1 => format!("{prefix}0").into(),
            _ => format!("{prefix}[0-{}]", count - 1).into(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.text.is_empty()
    }

    /// Attaches this list's position in the file to an error.
    pub fn locate(&self, error: Error) -> Error {
        error.at_address(self.address)
    }

    /// Returns the names in the order written. If a name has several ranges, the last varies
    /// fastest.
    pub fn expand(&self) -> Result<Vec<String>> {
        let explain = |error: Error| self.locate(error.under(quoted(&self.text)));
        expand(&self.text).map_err(explain)
    }
}

fn expand(text: &str) -> Result<Vec<String>> {
    let mut is_in_range = false;
    let separates = |character| {
        is_in_range = character == '[' || is_in_range && character != ']';
        character == ',' && !is_in_range
    };
    let mut names = Vec::new();
    for item in text.split(separates).map(str::trim).filter(|item| !item.is_empty()) {
        names.extend(expand_item(item, MAX_DEVICES - names.len())?);
    }
    Ok(names)
}

fn expand_item(item: &str, room: usize) -> Result<Vec<String>> {
    let mut names = vec![String::new()];
    for (index, piece) in item.split('[').enumerate() {
        let (numbers, plain) = match piece.split_once(']') {
            None if index == 0 => (vec![String::new()], piece),
            Some((ranges, plain)) if index > 0 && !plain.contains(']') => (numbers(ranges)?, plain),
            _ => refuse!("its brackets do not match"),
        };
        if plain.contains(char::is_control) {
            refuse!("a name cannot hold a control character");
        }
        if names.len() * numbers.len() > room {
            return Err(too_many());
        }
        if names[0].len() + numbers[0].len() + plain.len() > MAX_NAME_BYTES {
            refuse!("a name has at most {MAX_NAME_BYTES} bytes");
        }
        names = iproduct!(&names, &numbers).map(|(name, n)| format!("{name}{n}{plain}")).collect();
    }
    Ok(names)
}

fn numbers(ranges: &str) -> Result<Vec<String>> {
    let mut numbers = Vec::new();
    for range in ranges.split(',').map(str::trim) {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let width = first.len();
        match (first.parse::<u64>(), last.parse::<u64>()) {
            (Ok(first), Ok(last)) if first <= last && width <= 20 => {
                if last - first >= (MAX_DEVICES - numbers.len()) as u64 {
                    return Err(too_many());
                }
                numbers.extend((first..=last).map(|number| format!("{number:0width$}")));
            }
            _ => refuse!("{} is neither a number nor a rising range", quoted(range)),
        }
    }
    Ok(numbers)
}

fn too_many() -> Error {
    Error::new(format!("a list has at most {MAX_DEVICES} names"))
}

/// Writes ascending numbers as ranges, such as `0-3,7`.
pub(crate) fn ranges(numbers: impl Iterator<Item = u32>) -> String {
    let runs = numbers.map(|number| (number, number)).coalesce(|run, next| {
        if run.1 + 1 == next.0 { Ok((run.0, next.1)) } else { Err((run, next)) }
    });
    runs.map(|(a, b)| if a == b { a.to_string() } else { format!("{a}-{b}") }).join(",")
}

impl<T: Into<String>> From<T> for Names {
    fn from(text: T) -> Self {
        Self { text: text.into(), address: None }
    }
}

impl PartialEq for Names {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl fmt::Display for Names {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}

impl Serialize for Names {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.text)
    }
}

impl<'de> Deserialize<'de> for Names {
    fn deserialize<D: Deserializer<'de>>(input: D) -> std::result::Result<Self, D::Error> {
        input.deserialize_str(NamesVisitor)
    }
}

struct NamesVisitor;

impl<'de> de::Visitor<'de> for NamesVisitor {
    type Value = Names;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("names, such as \"gpu[0-7]\"")
    }

    fn visit_str<E>(self, text: &str) -> std::result::Result<Names, E> {
        Ok(text.into())
    }

    fn visit_borrowed_str<E>(self, text: &'de str) -> std::result::Result<Names, E> {
        Ok(Names { text: text.into(), address: Some(text.as_ptr().addr()) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_keep_their_order_and_their_zeros() {
        let names = expand("z, n[09-10,02]g[1,0]").unwrap();
        assert_eq!(names, ["z", "n09g1", "n09g0", "n10g1", "n10g0", "n02g1", "n02g0"]);
    }

    #[test]
    fn bad_lists_are_refused() {
        for list in ["a[1", "a]", "a[]", "a[2-1]", "a[[1]]", "a[0-99999999999]", "[0-9999][0-999]"]
        {
            assert!(expand(list).is_err(), "{list}");
        }
    }
}
