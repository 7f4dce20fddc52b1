//! Finds the members of a request's body that make an engine connect to a host.
//!
//! It must see all that the engines' parser sees, which is more than valid JSON. So it follows only strings and brackets.

use crate::Refusal;

const FIELDS: [&str; 5] =
    ["kv_transfer_params", "ec_transfer_params", "bootstrap_host", "bootstrap_port", "bootstrap_room"];
/// vLLM's route for token ids also reads them in here.
const CONTAINER: &str = "extra_args";
/// The longest of those names, with every letter escaped.
const MAX_NAME_BYTES: usize = 6 * 18;
const OPENING_BYTES: usize = 8;

/// Takes a body in chunks of any size.
#[derive(Clone, Debug, Default)]
pub struct HostFields {
    opening: Vec<u8>,
    depth: u32,
    in_string: bool,
    is_escaped: bool,
    /// The start of the last string.
    name: Vec<u8>,
    /// While in the value of a [`CONTAINER`], the depth of its name.
    container: Option<u32>,
    /// Which of [`FIELDS`] the outermost object has, and whether one is deeper.
    outermost: [bool; FIELDS.len()],
    is_nested: bool,
}

impl HostFields {
    pub fn of(body: &[u8]) -> Self {
        let mut fields = Self::default();
        fields.read(body);
        fields
    }

    pub fn read(&mut self, mut chunk: &[u8]) {
        self.opening.extend(chunk.iter().take(OPENING_BYTES - self.opening.len()));
        if self.first_sign().is_some_and(|sign| sign != b'{') {
            return;
        }
        while let Some((&byte, rest)) = chunk.split_first() {
            if self.in_string {
                chunk = self.read_string(chunk);
                continue;
            }
            match byte {
                b'"' => {
                    self.in_string = true;
                    self.name.clear();
                }
                b'{' | b'[' => self.depth = self.depth.saturating_add(1),
                b'}' | b']' => self.depth = self.depth.saturating_sub(1),
                b':' => self.note_name(),
                _ => {}
            }
            chunk = rest;
        }
    }

    /// The members that blank those that were found. None if there is a field that they would not reach.
    pub fn blanks(&self) -> Option<String> {
        // Python reads UTF-16 and UTF-32 too.
        let is_wide = self.opening.contains(&0) && self.first_sign().is_none_or(|sign| sign == b'{');
        let found = FIELDS.iter().zip(self.outermost).filter(|(_, is_found)| *is_found);
        (!is_wide && !self.is_nested)
            .then(|| Vec::from_iter(found.map(|(name, _)| format!(r#""{name}":null"#))).join(","))
    }

    pub fn refusal() -> Refusal {
        let message = "This request may not set the fields of a KV transfer, and must be in UTF-8.".into();
        Refusal { status: 400, retry_after_s: 0, code: "transfer_fields".into(), message }
    }

    /// The first byte that is neither space nor part of a byte order mark.
    fn first_sign(&self) -> Option<u8> {
        self.opening
            .iter()
            .copied()
            .find(|byte| !byte.is_ascii_whitespace() && !b"\0\xef\xbb\xbf\xfe\xff".contains(byte))
    }

    /// Reads up to the next quote or backslash, and returns the rest.
    fn read_string<'a>(&mut self, chunk: &'a [u8]) -> &'a [u8] {
        let skipped = usize::from(std::mem::take(&mut self.is_escaped));
        let end = memchr::memchr2(b'"', b'\\', &chunk[skipped..]).map_or(chunk.len(), |at| skipped + at);
        let stop = chunk.get(end).copied();
        (self.in_string, self.is_escaped) = (stop != Some(b'"'), stop == Some(b'\\'));
        let text = &chunk[..end + usize::from(self.is_escaped)];
        self.name.extend(text.iter().take(MAX_NAME_BYTES + 1 - self.name.len()));
        chunk.get(end + 1..).unwrap_or_default()
    }

    fn note_name(&mut self) {
        let unescape = || serde_json::from_slice::<String>(&[b"\"", &self.name[..], b"\""].concat()).ok();
        let unescaped = self.name.contains(&b'\\').then(unescape).flatten();
        let name = unescaped.as_ref().map_or(&self.name[..], String::as_bytes);
        let outer = self.container.filter(|&depth| depth < self.depth);
        self.container = outer.or((name == CONTAINER.as_bytes()).then_some(self.depth));
        match FIELDS.iter().position(|field| field.as_bytes() == name) {
            Some(at) if self.depth == 1 => self.outermost[at] = true,
            Some(_) => self.is_nested |= outer.is_some(),
            None => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_is_found_however_it_is_written_and_cut() {
        let wide: Vec<u8> = "{}".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for (body, expected) in [
            (&br#"{"prompt":"\\","kv_transfer_params" : {}}"#[..], Some(r#""kv_transfer_params":null"#)),
            (
                br#"{"t":NaN,"bootstrap\u005fhost":"a","bootstrap_room":1}"#,
                Some(r#""bootstrap_host":null,"bootstrap_room":null"#),
            ),
            (b"\xef\xbb\xbf {\"bootstrap_port\":1}", Some(r#""bootstrap_port":null"#)),
            (br#"{"prompt":"what is \"kv_transfer_params\": for?","stop":["bootstrap_host"]}"#, Some("")),
            (br#"{"tools":[{"properties":{"bootstrap_host":{}}}]}"#, Some("")),
            (br#"{"tools":[{"properties":{"extra_args":{},"bootstrap_host":{}}}]}"#, Some("")),
            (b"--form\r\n\0{\"bootstrap_host\":1}", Some("")),
            (br#"{"sampling_params":{"extra_args":{"kv_transfer_params":{}}}}"#, None),
            (&wide, None),
        ] {
            for size in [1, 3, body.len()] {
                let mut fields = HostFields::default();
                body.chunks(size).for_each(|chunk| fields.read(chunk));
                assert_eq!(fields.blanks().as_deref(), expected, "{}", body.escape_ascii());
            }
        }
    }
}
