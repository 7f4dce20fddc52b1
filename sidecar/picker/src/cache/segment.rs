//! Runs of an engine's blocks without a branch, and where each block is kept.

use super::event::Tier;

const OFFSET_BITS: u32 = 12;
pub const MAX_BLOCKS: usize = 1 << OFFSET_BITS;
pub const MAX_SEGMENTS: usize = 1 << (u32::BITS - OFFSET_BITS);

/// One block. A large pool has millions, so they are packed.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C, packed(4))]
pub struct Slot {
    pub hash: u64,
    /// The GPU may hold a block twice.
    pub copies: u8,
    pub in_cpu: bool,
    pub on_disk: bool,
    /// A bit for each group with a window that has the block.
    pub windows: u8,
}

impl Slot {
    /// Whether it is in this tier, or in a faster one.
    pub fn is_within(self, tier: Tier) -> bool {
        self.copies > 0 || (tier != Tier::Gpu && self.in_cpu) || (tier == Tier::Disk && self.on_disk)
    }
}

/// A segment's number, and a block's place in it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position(u32);

impl Position {
    pub fn new(segment: usize, offset: usize) -> Self {
        Self((segment << OFFSET_BITS | offset) as u32)
    }

    pub fn segment(self) -> usize {
        (self.0 >> OFFSET_BITS) as usize
    }

    pub fn offset(self) -> usize {
        self.0 as usize % MAX_BLOCKS
    }
}

/// Names a segment, and no other that takes its number later.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SegmentId {
    pub number: u32,
    pub serial: u32,
}

#[derive(Debug, Default)]
pub struct Segment {
    /// The last is in some tier. Those before it need not be, since a lower tier may evict heads first.
    pub slots: Vec<Slot>,
    pub serial: u32,
    pub parent: Option<SegmentId>,
    /// How many blocks come before the first.
    pub depth: u32,
    /// False while that is only estimated, since the chain begins at a block that is not known.
    pub is_exact: bool,
    /// Once its tail has gone, what follows may be another text, and starts a segment of its own.
    pub is_closed: bool,
    /// For each tier, how many of the first blocks are within it.
    heads: [u16; 3],
}

impl Segment {
    pub fn new(serial: u32, parent: Option<SegmentId>, depth: u32, is_exact: bool) -> Self {
        Self { serial, parent, depth, is_exact, ..Self::default() }
    }

    pub fn head(&self, tier: Tier) -> u32 {
        self.heads[tier as usize].into()
    }

    pub fn edit(&mut self, offset: usize, edit: impl FnOnce(&mut Slot)) {
        edit(&mut self.slots[offset]);
        for (head, tier) in self.heads.iter_mut().zip([Tier::Gpu, Tier::Cpu, Tier::Disk]) {
            if offset <= usize::from(*head) {
                let rest = if self.slots[offset].is_within(tier) { usize::from(*head) } else { offset };
                *head = (rest + self.slots[rest..].iter().take_while(|slot| slot.is_within(tier)).count()) as u16;
            }
        }
    }
}
