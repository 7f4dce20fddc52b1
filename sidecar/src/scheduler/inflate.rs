//! Compressed request bodies. Each format is known by its first bytes, so the filter need not send a header.

use std::io::Read;

use flate2::read::{MultiGzDecoder, ZlibDecoder};
use usher_wire::INSPECT_LIMIT_BYTES;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    Gzip,
    Deflate,
    Zstd,
}

impl Compression {
    pub fn of(body: &[u8]) -> Option<Self> {
        match *body {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            [0x28, 0xb5, 0x2f, 0xfd, ..] => Some(Self::Zstd),
            [0x78, flags, ..] if u16::from_be_bytes([0x78, flags]).is_multiple_of(31) => Some(Self::Deflate),
            _ => None,
        }
    }

    /// `None` if the body is damaged, or would pass the inspection limit. No more than that is ever inflated.
    pub fn inflate(self, body: &[u8]) -> Option<Vec<u8>> {
        let reader: Box<dyn Read> = match self {
            Self::Gzip => Box::new(MultiGzDecoder::new(body)),
            Self::Deflate => Box::new(ZlibDecoder::new(body)),
            Self::Zstd => {
                let mut decoder = zstd::Decoder::with_buffer(body).ok()?;
                decoder.window_log_max(INSPECT_LIMIT_BYTES.ilog2()).ok()?;
                Box::new(decoder)
            }
        };
        let mut plain = Vec::new();
        reader.take(INSPECT_LIMIT_BYTES as u64 + 1).read_to_end(&mut plain).ok()?;
        (plain.len() <= INSPECT_LIMIT_BYTES).then_some(plain)
    }
}

#[cfg(test)]
mod tests {
    use flate2::read::{GzEncoder, ZlibEncoder};

    use super::*;

    fn packed(plain: &[u8]) -> [Vec<u8>; 3] {
        let (mut gzip, mut zlib, level) = (Vec::new(), Vec::new(), flate2::Compression::fast());
        GzEncoder::new(plain, level).read_to_end(&mut gzip).unwrap();
        ZlibEncoder::new(plain, level).read_to_end(&mut zlib).unwrap();
        [gzip, zlib, zstd::encode_all(plain, 1).unwrap()]
    }

    fn inflate(body: &[u8]) -> Option<Vec<u8>> {
        Compression::of(body)?.inflate(body)
    }

    #[test]
    fn each_format_is_read_unless_it_is_cut_or_inflates_past_the_limit() {
        let plain = br#"{"model":"m","prompt":"Hello"}"#;
        for body in packed(plain) {
            assert_eq!(inflate(&body).as_deref(), Some(&plain[..]));
            assert_eq!(inflate(&body[..body.len() / 2]).filter(|read| read == plain), None);
        }
        for bomb in packed(&vec![b' '; INSPECT_LIMIT_BYTES + 1]) {
            assert_eq!(inflate(&bomb), None);
        }
    }

    #[test]
    fn a_zstd_window_that_is_larger_than_any_body_is_not_filled() {
        // The header asks for a window of a terabyte, and the one block repeats a space five times.
        assert_eq!(inflate(b"\x28\xb5\x2f\xfd\0\xf0\x2b\0\0 "), None);
        assert_eq!(inflate(b"\x28\xb5\x2f\xfd\0\x58\x2b\0\0 ").unwrap(), b"     ");
    }
}
