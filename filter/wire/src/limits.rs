//! The limits that both front ends keep.

/// The largest body that a call may carry.
pub const MAX_BODY_BYTES: u64 = 64 << 20;

/// By default a larger body is not read, and is routed on load alone.
pub const INSPECT_LIMIT_BYTES: usize = 16 << 20;

/// How many bytes of bodies one filter VM, or the ext_proc server, holds for inspection by default.
pub const BUFFER_BUDGET_BYTES: usize = 128 << 20;

/// A body up to this size is inspected even when larger ones have used up the budget.
pub const SMALL_BODY_BYTES: usize = 128 << 10;

/// The largest frame on a VM's stream.
pub const MAX_STREAM_FRAME_BYTES: usize = 128 << 10;
