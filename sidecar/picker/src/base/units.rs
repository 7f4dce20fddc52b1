//! The quantities that the picker reckons in. Each has a type, so that two of different kinds cannot be added.

use std::{ops::Div, time::Duration};

use derive_more::{Add, AddAssign, Mul, Sub, SubAssign, Sum};

/// A quantity that is estimated, and so may be a fraction, or negative as a difference.
macro_rules! estimate {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd, Add, AddAssign, Sub, SubAssign, Mul, Sum)]
        pub(crate) struct $name(pub f64);

        #[allow(dead_code, reason = "not every unit needs both bounds")]
        impl $name {
            pub const ZERO: Self = Self(0.0);

            pub fn min(self, other: Self) -> Self {
                Self(self.0.min(other.0))
            }

            pub fn max(self, other: Self) -> Self {
                Self(self.0.max(other.0))
            }
        }

        impl Div for $name {
            type Output = f64;

            fn div(self, other: Self) -> f64 {
                self.0 / other.0
            }
        }
    };
}

/// The size of a prompt's text. It is exact, since usher has the text and no tokenizer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Add, AddAssign, Sub, SubAssign, Sum)]
pub(crate) struct Bytes(pub u64);

estimate! {
    /// What engines count prompts, responses and caches in.
    Tokens
}

estimate! {
    /// Real time. Costs are in this unit.
    Millis
}

impl Bytes {
    pub const ZERO: Self = Self(0);

    pub fn saturating_sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }

    /// The share of `whole` that this is.
    pub fn share_of(self, whole: Self) -> f64 {
        self.0 as f64 / whole.0.max(1) as f64
    }

    pub fn to_tokens(self, tokens_per_byte: f64) -> Tokens {
        Tokens(self.0 as f64 * tokens_per_byte)
    }
}

impl From<u32> for Bytes {
    fn from(bytes: u32) -> Self {
        Self(bytes.into())
    }
}

impl Tokens {
    /// A negative count is no bytes.
    pub fn to_bytes(self, tokens_per_byte: f64) -> Bytes {
        Bytes((self.0 / tokens_per_byte) as u64)
    }

    /// Rounded down, for people.
    pub fn whole(self) -> u32 {
        self.0 as u32
    }
}

impl From<u32> for Tokens {
    fn from(tokens: u32) -> Self {
        Self(tokens.into())
    }
}

impl Millis {
    /// A negative time is none.
    pub fn nanos(self) -> u64 {
        (self.0 * 1e6) as u64
    }

    /// How many tokens move in this time.
    pub fn tokens_at(self, per_token: Self) -> Tokens {
        Tokens(self / per_token)
    }
}

impl From<Duration> for Millis {
    fn from(duration: Duration) -> Self {
        Self(duration.as_secs_f64() * 1e3)
    }
}

impl From<Millis> for Duration {
    fn from(time: Millis) -> Self {
        Self::from_nanos(time.nanos())
    }
}
