//! Parses XML into a tree of elements, with limits on the tree's size and depth.

use quick_xml::events::{BytesStart, Event};
use quick_xml::{Reader, XmlVersion};

use crate::error::{Error, Result};
use crate::import::table::second_machine;

const MAX_NESTING: usize = 32;
const MAX_ELEMENTS: usize = 1 << 16;

pub(super) struct Element {
    pub name: String,
    attributes: Vec<(String, String)>,
    pub children: Vec<Element>,
    pub offset: usize,
}

/// Parses the element at the offset `start`. Any text after the element is ignored, except that a
/// second topology is an error.
pub(super) fn parse(text: &str, start: usize) -> Result<Element> {
    let (mut reader, mut open) = (Reader::from_str(&text[start..]), Vec::<Element>::new());
    reader.config_mut().expand_empty_elements = true;
    let mut elements = 0;
    loop {
        let offset = start + reader.buffer_position() as usize;
        let fault = |message: String| Error::new(message).at_offset(text, offset);
        match reader.read_event().map_err(|error| fault(error.to_string()))? {
            Event::Start(_) if open.len() == MAX_NESTING => {
                return Err(fault(format!("elements nest at most {MAX_NESTING} deep")));
            }
            Event::Start(_) if elements == MAX_ELEMENTS => {
                return Err(fault(format!("a file has at most {MAX_ELEMENTS} elements")));
            }
            Event::Start(tag) => {
                elements += 1;
                open.push(Element::new(&tag, offset).map_err(|error| fault(error.to_string()))?);
            }
            Event::End(_) => match (open.pop(), open.last_mut()) {
                (closed, Some(parent)) => parent.children.extend(closed),
                (None, None) => return Err(fault("no element is open".into())),
                (Some(root), None) => {
                    let end = start + reader.buffer_position() as usize;
                    return match start_of("<system", &text[end..]) {
                        Some(at) => Err(second_machine(text[..end + at].matches('\n').count() + 1)),
                        None => Ok(root),
                    };
                }
            },
            Event::Eof => return Err(fault("the file ends before `</system>`".into())),
            _ => {}
        }
    }
}

/// Returns the offset of the first `tag` that is at the start of a line, apart from indentation.
pub(super) fn start_of(tag: &str, text: &str) -> Option<usize> {
    let starts_line = |&at: &usize| {
        text[..at].chars().rev().take_while(|&character| character != '\n').all(char::is_whitespace)
    };
    text.match_indices(tag).map(|(at, _)| at).find(starts_line)
}

impl Element {
    fn new(tag: &BytesStart, offset: usize) -> quick_xml::Result<Self> {
        let mut attributes = Vec::new();
        for attribute in tag.attributes().with_checks(false) {
            let attribute = attribute?;
            let value = attribute.normalized_value(XmlVersion::Implicit1_0)?;
            attributes.push((attribute.key.0.into(), value.trim().into()));
        }
        Ok(Self { name: tag.name().0.into(), attributes, children: Vec::new(), offset })
    }

    /// Returns an attribute's value, or an empty string if it is absent. NCCL either omits an
    /// unknown value or leaves it empty.
    pub fn get(&self, name: &str) -> &str {
        self.attributes.iter().find(|(key, _)| key == name).map_or("", |(_, value)| value)
    }

    pub fn children(&self, name: &str) -> impl Iterator<Item = &Self> {
        self.children.iter().filter(move |child| child.name == name)
    }
}
