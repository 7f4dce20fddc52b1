//! Compressed request bodies. Each format is known by its first bytes, since engines differ in the header that they want.

use std::io::Read;

use flate2::read::{MultiGzDecoder, ZlibDecoder};

/// zstd reserves a window of the size that a body asks for, up to this.
#[cfg(feature = "zstd")]
const MAX_WINDOW_BYTES: usize = 16 << 20;
/// Text seldom shrinks by more. A body that inflates further costs far more to read than to send.
const USUAL_RATIO: usize = 16;
const ALWAYS_CHEAP_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NotInflated {
    TooLarge,
    /// The body is damaged, or this build lacks its format.
    Unreadable,
}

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

    /// The size up to which inflating a body is no more work than its sender has done.
    pub fn cheap_limit(body: &[u8]) -> usize {
        body.len().saturating_mul(USUAL_RATIO).max(ALWAYS_CHEAP_BYTES)
    }

    /// No more than `limit` is ever inflated.
    pub fn inflate(self, body: &[u8], limit: usize) -> Result<String, NotInflated> {
        let mut plain = Vec::new();
        let reader = self.reader(body).ok_or(NotInflated::Unreadable)?;
        reader.take(limit as u64 + 1).read_to_end(&mut plain).map_err(|_| NotInflated::Unreadable)?;
        if plain.len() > limit {
            return Err(NotInflated::TooLarge);
        }
        String::from_utf8(plain).map_err(|_| NotInflated::Unreadable)
    }

    fn reader(self, body: &[u8]) -> Option<Box<dyn Read + '_>> {
        match self {
            Self::Gzip => Some(Box::new(MultiGzDecoder::new(body))),
            Self::Deflate => Some(Box::new(ZlibDecoder::new(body))),
            #[cfg(feature = "zstd")]
            Self::Zstd => {
                let mut decoder = zstd::Decoder::with_buffer(body).ok()?;
                decoder.window_log_max(MAX_WINDOW_BYTES.ilog2()).ok()?;
                Some(Box::new(decoder))
            }
            #[cfg(not(feature = "zstd"))]
            Self::Zstd => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use flate2::read::{GzEncoder, ZlibEncoder};

    use super::*;

    const LIMIT: usize = 1 << 20;

    fn packed(plain: &[u8]) -> [Vec<u8>; 3] {
        let (mut gzip, mut zlib, level) = (Vec::new(), Vec::new(), flate2::Compression::fast());
        GzEncoder::new(plain, level).read_to_end(&mut gzip).unwrap();
        ZlibEncoder::new(plain, level).read_to_end(&mut zlib).unwrap();
        [gzip, zlib, zstd::encode_all(plain, 1).unwrap()]
    }

    fn inflate(body: &[u8]) -> Option<Vec<u8>> {
        Compression::of(body)?.inflate(body, LIMIT).ok().map(String::into_bytes)
    }

    #[test]
    fn each_format_is_read_unless_it_is_cut_or_inflates_past_the_limit() {
        let plain = br#"{"model":"m","prompt":"Hello"}"#;
        for body in packed(plain) {
            assert_eq!(inflate(&body).as_deref(), Some(&plain[..]));
            assert_eq!(inflate(&body[..body.len() / 2]).filter(|read| read == plain), None);
        }
        for bomb in packed(&vec![b' '; LIMIT + 1]) {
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
