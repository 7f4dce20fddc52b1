//! Finds the model in a multipart form, as transcriptions have it.

use std::ops::Range;

use memchr::memmem;

/// A boundary has 70 characters at most, and a part's headers are short.
const MAX_LINE_BYTES: usize = 80;
const MAX_HEADER_BYTES: usize = 2048;

/// Whether a body looks like a multipart form.
pub fn is_form(body: &[u8]) -> bool {
    delimiter(body).is_some()
}

/// Where the value of the field `model` stands. The start of a body will do, if the field is in it.
pub fn model_span(body: &[u8]) -> Option<Range<usize>> {
    let delimiter = [b"\r\n", delimiter(body)?].concat();
    let mut start = 0;
    for end in memmem::find_iter(body, &delimiter) {
        let part = body.get(start..end)?;
        let header_bytes = memmem::find(part.get(..MAX_HEADER_BYTES).unwrap_or(part), b"\r\n\r\n");
        if let Some(length) = header_bytes.filter(|&length| part.get(..length).is_some_and(names_model)) {
            return Some(start + length + 4..end);
        }
        start = end + delimiter.len();
    }
    None
}

/// The first line, which is two hyphens and the boundary.
fn delimiter(body: &[u8]) -> Option<&[u8]> {
    let start = body.get(..MAX_LINE_BYTES).unwrap_or(body);
    body.get(..memmem::find(start, b"\r\n")?).filter(|line| line.len() > 2 && line.starts_with(b"--"))
}

fn names_model(headers: &[u8]) -> bool {
    let headers = String::from_utf8_lossy(headers).to_ascii_lowercase();
    let disposition = headers.lines().find_map(|line| line.strip_prefix("content-disposition:"));
    let mut parameters = disposition.unwrap_or_default().split(';').map(str::trim);
    parameters.any(|parameter| matches!(parameter, "name=\"model\"" | "name=model"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn model(parts: &[(&str, &str)]) -> Option<String> {
        let part = |(parameters, value): &(&str, &str)| {
            format!("--B\r\nContent-Disposition: form-data; {parameters}\r\n\r\n{value}\r\n")
        };
        let form = parts.iter().map(part).collect::<String>() + "--B--\r\n";
        Some(form.get(model_span(form.as_bytes())?)?.into())
    }

    #[test]
    fn the_field_is_found_before_or_after_the_file_and_not_inside_it() {
        let file = ("name=\"file\"; filename=\"model\"", "Content-Disposition: form-data; name=\"model\"\r\n\r\nx");
        assert_eq!(model(&[("name=\"model\"", "speech"), file]).as_deref(), Some("speech"));
        assert_eq!(model(&[file, ("name=model", "a/b")]).as_deref(), Some("a/b"));
        assert_eq!(model(&[file]), None);
        assert!(!is_form(b"{}\r\n") && !is_form(b"--\r\n"));
    }
}
