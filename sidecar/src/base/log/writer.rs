//! Writes the log from a thread of its own, so that a standard error which nobody reads stops neither picks nor
//! scrapes.

use std::{
    io::{self, Write},
    sync::Arc,
    thread::{self, ThreadId},
    time::Duration,
};

use parking_lot::{Condvar, Mutex, MutexGuard};

/// Lines that do not fit in this are dropped, and counted.
const MAX_QUEUED_BYTES: usize = 1 << 20;
/// The thread that started the writer waits this long for each of its lines. So while the output flows, a change is in
/// the log before anyone can see its effect. No other thread ever waits.
const PATIENCE: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub struct Writer {
    queue: Mutex<Queue>,
    changed: Condvar,
    patient_thread: ThreadId,
}

#[derive(Debug, Default)]
struct Queue {
    lines: Vec<u8>,
    is_writing: bool,
    /// A wait has timed out, and the queue has not been empty since.
    is_stalled: bool,
    dropped: u64,
}

impl Writer {
    pub fn start(output: impl Write + Send + 'static) -> io::Result<Arc<Self>> {
        let writer =
            Arc::new(Self { queue: Mutex::default(), changed: Condvar::new(), patient_thread: thread::current().id() });
        let shared = writer.clone();
        thread::Builder::new().name("log".into()).spawn(move || shared.run(output))?;
        Ok(writer)
    }

    /// Waits until every line is written, or `patience` runs out.
    pub fn drain(&self, patience: Duration) {
        self.wait(&mut self.queue.lock(), patience);
    }

    fn wait(&self, queue: &mut MutexGuard<Queue>, patience: Duration) {
        let busy = |queue: &mut Queue| queue.is_writing || !queue.lines.is_empty();
        queue.is_stalled = self.changed.wait_while_for(queue, busy, patience).timed_out();
    }

    fn run(&self, mut output: impl Write) {
        let mut queue = self.queue.lock();
        loop {
            self.changed.wait_while(&mut queue, |queue| queue.lines.is_empty());
            let lines = std::mem::take(&mut queue.lines);
            let dropped = std::mem::take(&mut queue.dropped);
            queue.is_writing = true;
            MutexGuard::unlocked(&mut queue, || {
                // A write for each line keeps it whole on a pipe that Envoy shares. A closed output is not an error.
                let _ = lines.split_inclusive(|&byte| byte == b'\n').try_for_each(|line| output.write_all(line));
                if dropped > 0 {
                    tracing::warn!(lines = dropped, "the log was not being read, so lines were dropped");
                }
            });
            queue.is_writing = false;
            queue.is_stalled &= !queue.lines.is_empty();
            self.changed.notify_all();
        }
    }
}

/// Each write is one whole line.
impl Write for &Writer {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut queue = self.queue.lock();
        if queue.lines.len() >= MAX_QUEUED_BYTES {
            queue.dropped += 1;
            return Ok(line.len());
        }
        queue.lines.extend_from_slice(line);
        self.changed.notify_all();
        if !queue.is_stalled && thread::current().id() == self.patient_thread {
            self.wait(&mut queue, PATIENCE);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead as _, BufReader};

    use super::*;

    #[test]
    fn an_output_that_nobody_reads_blocks_nobody_and_loses_only_whole_lines() {
        let (reader, output) = io::pipe().unwrap();
        let writer = Writer::start(output).unwrap();
        let line = "x".repeat(999) + "\n";
        (0..5000).for_each(|_| (&*writer).write_all(line.as_bytes()).unwrap());
        let dropped = writer.queue.lock().dropped;
        assert!(dropped > 0 && writer.queue.lock().lines.len() < MAX_QUEUED_BYTES + line.len());

        let kept = BufReader::new(reader).lines().take(MAX_QUEUED_BYTES / line.len());
        assert!(kept.map(Result::unwrap).all(|kept| kept == line.trim_end()));
    }
}
