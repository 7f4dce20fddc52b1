//! Reads the text files that people write.

use std::{io, path::Path, time::Duration};

use anyhow::{Context as _, anyhow};
use serde::de::DeserializeOwned;

/// A file is empty while a command that is redirected to it runs, so that counts only once it has lasted this long.
pub const BLANK_GRACE: Duration = Duration::from_secs(8);

/// Reads a file as an editor may have saved it: UTF-8 or UTF-16, with or without a byte order mark, with any line ends.
pub fn read(path: &Path) -> anyhow::Result<String> {
    std::fs::read(path).and_then(decode).with_context(|| format!("cannot read {}", path.display()))
}

pub fn decode(bytes: Vec<u8>) -> io::Result<String> {
    let text = io::read_to_string(as_utf8(&*bytes));
    let text = text.map_err(|_| io::Error::new(io::ErrorKind::InvalidData, "it is not text: save it as UTF-8"))?;
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

pub fn as_utf8(bytes: impl io::Read) -> impl io::Read {
    encoding_rs_io::DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes)
}

/// Parses YAML or JSON. An error is one line that names the field and its place.
pub fn yaml<T: DeserializeOwned>(text: &str) -> anyhow::Result<T> {
    let mut field = String::new();
    // The default budget is too small for a config with thousands of tenants. Aliases keep their own limits.
    let options = serde_saphyr::options! { budget: None };
    let parsed = serde_saphyr::with_deserializer_from_str_with_options(text, options, |yaml| {
        serde_path_to_error::deserialize(yaml).map_err(|error| {
            field = error.path().iter().next().map(|_| format!("{}: ", error.path())).unwrap_or_default();
            error.into_inner()
        })
    });
    parsed.map_err(|error| anyhow!("{field}{}", error.without_snippet()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_saved_on_windows_reads_like_a_clean_one() {
        let saved = "\u{feff}é: 1\r\nb: 2\r\n";
        let encodings: [Vec<u8>; 3] = [
            saved.into(),
            saved.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            saved.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        ];
        for bytes in encodings {
            assert_eq!(decode(bytes).unwrap(), "é: 1\nb: 2\n");
        }
    }

    #[test]
    fn other_bytes_are_refused_with_the_fix() {
        assert!(decode(vec![0xe9, b'a']).unwrap_err().to_string().contains("UTF-8"));
    }
}
