//! Reads MessagePack in place. Most of a batch is token ids, which are skipped and never held.

use rmp::Marker;

/// The head of a value. The items of an array or a map follow it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Head<'a> {
    Nil,
    /// A negative one has the bits of its `i64`.
    Integer(u64),
    Text(&'a [u8]),
    Binary(&'a [u8]),
    Array(u64),
    Map(u64),
    Other,
}

#[derive(Debug)]
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    /// `None` if the bytes end first.
    #[inline]
    pub fn head(&mut self) -> Option<Head<'a>> {
        let signed =
            |bits: u64, bytes: u32| Head::Integer(((bits << (64 - 8 * bytes)) as i64 >> (64 - 8 * bytes)) as u64);
        Some(match Marker::from_u8(*self.0.split_off_first()?) {
            Marker::Null => Head::Nil,
            Marker::FixPos(number) => Head::Integer(number.into()),
            Marker::FixNeg(number) => Head::Integer(i64::from(number) as u64),
            Marker::U8 => Head::Integer(self.number::<1>()?),
            Marker::U16 => Head::Integer(self.number::<2>()?),
            Marker::U32 => Head::Integer(self.number::<4>()?),
            Marker::U64 | Marker::I64 => Head::Integer(self.number::<8>()?),
            Marker::I8 => signed(self.number::<1>()?, 1),
            Marker::I16 => signed(self.number::<2>()?, 2),
            Marker::I32 => signed(self.number::<4>()?, 4),
            Marker::FixStr(length) => Head::Text(self.bytes(length.into())?),
            Marker::Str8 => Head::Text(self.sized::<1>(0)?),
            Marker::Str16 => Head::Text(self.sized::<2>(0)?),
            Marker::Str32 => Head::Text(self.sized::<4>(0)?),
            Marker::Bin8 => Head::Binary(self.sized::<1>(0)?),
            Marker::Bin16 => Head::Binary(self.sized::<2>(0)?),
            Marker::Bin32 => Head::Binary(self.sized::<4>(0)?),
            Marker::FixArray(length) => Head::Array(length.into()),
            Marker::Array16 => Head::Array(self.number::<2>()?),
            Marker::Array32 => Head::Array(self.number::<4>()?),
            Marker::FixMap(length) => Head::Map(length.into()),
            Marker::Map16 => Head::Map(self.number::<2>()?),
            Marker::Map32 => Head::Map(self.number::<4>()?),
            other => self.opaque(other).map(|_| Head::Other)?,
        })
    }

    /// The head of the next value, whose items are skipped.
    #[inline]
    pub fn value(&mut self) -> Option<Head<'a>> {
        let head = self.head()?;
        // A count in place of recursion, so that no nesting can exhaust the stack.
        let mut left = items(head);
        while left > 0 {
            left = if self.skip_token_id() { left } else { left.checked_add(items(self.head()?))? } - 1;
        }
        Some(head)
    }

    /// Skips the next value if it is a number of up to 32 bits. Their sizes follow no pattern, so a table does better than a
    /// branch for each.
    #[inline]
    fn skip_token_id(&mut self) -> bool {
        const SIZES: [u8; 256] = {
            let mut sizes = [0; 256];
            let mut marker = 0;
            while marker < 0x80 {
                sizes[marker] = 1;
                marker += 1;
            }
            sizes[0xcc] = 2;
            sizes[0xcd] = 3;
            sizes[0xce] = 5;
            sizes
        };
        let size = self.0.first().map_or(0, |&marker| SIZES[usize::from(marker)]);
        size > 0 && self.bytes(size.into()).is_some()
    }

    fn opaque(&mut self, marker: Marker) -> Option<&'a [u8]> {
        match marker {
            Marker::True | Marker::False => Some(&[]),
            Marker::F32 => self.bytes(4),
            Marker::F64 => self.bytes(8),
            Marker::FixExt1 => self.bytes(2),
            Marker::FixExt2 => self.bytes(3),
            Marker::FixExt4 => self.bytes(5),
            Marker::FixExt8 => self.bytes(9),
            Marker::FixExt16 => self.bytes(17),
            Marker::Ext8 => self.sized::<1>(1),
            Marker::Ext16 => self.sized::<2>(1),
            Marker::Ext32 => self.sized::<4>(1),
            _ => None,
        }
    }

    #[inline]
    fn number<const BYTES: usize>(&mut self) -> Option<u64> {
        Some(self.bytes(BYTES as u64)?.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    fn sized<const BYTES: usize>(&mut self, extra: u64) -> Option<&'a [u8]> {
        let length = self.number::<BYTES>()?;
        self.bytes(length + extra)
    }

    #[inline]
    fn bytes(&mut self, length: u64) -> Option<&'a [u8]> {
        self.0.split_off(..usize::try_from(length).ok()?)
    }
}

#[inline]
fn items(head: Head<'_>) -> u64 {
    match head {
        Head::Array(length) => length,
        Head::Map(length) => 2 * length,
        _ => 0,
    }
}
