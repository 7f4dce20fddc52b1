//! What the user is told beside the results.

use std::{
    fmt,
    io::{self, Write as _},
};

/// A closed standard error is no reason to stop.
pub fn say(line: fmt::Arguments) {
    let _ = writeln!(io::stderr(), "{line}");
}
