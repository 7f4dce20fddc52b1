//! Changes to the bytes of a body.

use serde::{Deserialize, Serialize};

/// Replaces the bytes `start..end`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Edit {
    pub start: usize,
    pub end: usize,
    pub text: String,
}

/// Makes `edits`, which are in order, in the start of a body. One that does not fit is left out.
pub fn apply(body: &mut Vec<u8>, edits: &[Edit]) {
    for Edit { start, end, text } in edits.iter().rev() {
        if body.get(*start..*end).is_some() {
            body.splice(*start..*end, text.bytes());
        }
    }
}

/// Puts `members` at the end of a JSON object. Of two equal names engines take the last, so these overwrite the client's.
/// Returns false, and changes nothing, if the body does not end as an object does.
pub fn append(body: &mut Vec<u8>, members: &str) -> bool {
    let Some(rest) = body.trim_ascii_end().strip_suffix(b"}").map(<[u8]>::trim_ascii_end) else { return false };
    let comma = if rest.ends_with(b"{") { "" } else { "," };
    body.truncate(rest.len());
    [comma, members, "}"].into_iter().for_each(|text| body.extend_from_slice(text.as_bytes()));
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_go_before_the_closing_brace() {
        for (body, expected) in
            [(r#"{"a":{}}"#, r#"{"a":{},"b":1}"#), ("{ }\r\n", r#"{"b":1}"#), ("[1]", "[1]"), ("", "")]
        {
            let mut bytes = body.as_bytes().to_vec();
            assert_eq!(append(&mut bytes, r#""b":1"#), body != expected);
            assert_eq!(bytes, expected.as_bytes());
        }
    }
}
