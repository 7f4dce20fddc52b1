//! Writes live traffic as a Mooncake trace: times, lengths and salted hashes, and no text.

use std::{
    fs::File,
    hash::{BuildHasher as _, RandomState},
    io::Write as _,
    os::unix::fs::FileExt as _,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
        mpsc,
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Context as _, ensure};
use foldhash::HashMap;
use usher_picker::{Prompt, Usage};
use usher_sim::trace::{MOONCAKE_BLOCK_TOKENS as BLOCK_TOKENS, MooncakeRecord};

use crate::base::fault::Fault;

/// What may wait for a slow disk, in requests and in blocks of their prompts (16 MiB).
const MAX_QUEUED_REQUESTS: usize = 4096;
const MAX_QUEUED_BLOCKS: usize = 1 << 20;
/// Each of two generations remembers the boundaries in 50 million tokens.
const BOUNDARIES_KEPT: usize = 100_000;
/// More than the ids of the longest prompt take.
const MAX_LINE_BYTES: u64 = 1 << 20;
/// For a response that has no token counts.
const BYTES_PER_TOKEN: u32 = 4;
/// Many readers of JSON keep a number in a double.
const ID_BITS: u32 = 53;

#[derive(Debug)]
struct Entry {
    at: Duration,
    prompt: Prompt,
    usage: Usage,
    chunks: u32,
}

#[derive(Debug, Default)]
struct Backlog {
    blocks: AtomicUsize,
    overflowed: AtomicBool,
}

/// Dropping it waits until all that it has accepted is written.
#[derive(Debug)]
pub struct Recorder {
    start: Instant,
    /// The trace's time at `start`.
    resumed_at: Duration,
    backlog: Arc<Backlog>,
    writer: Option<(mpsc::SyncSender<Entry>, JoinHandle<()>)>,
}

impl Recorder {
    /// Continues an earlier recording, so that a sidecar can restart, and refuses to touch any other file.
    pub fn create(path: &Path) -> anyhow::Result<Self> {
        let context = || format!("cannot record to {} (--record-trace)", path.display());
        let file = File::options().create(true).read(true).append(true).open(path).with_context(context)?;
        let (length, resumed_at) = end_of(&file).with_context(context)?;

        let (entries, queue) = mpsc::sync_channel(MAX_QUEUED_REQUESTS);
        let backlog = Arc::new(Backlog::default());
        let (shared, fault) = (backlog.clone(), Fault::new("recording the trace", path.display()));
        let thread =
            thread::Builder::new().name("recorder".into()).spawn(move || write(queue, &shared, file, length, fault))?;
        Ok(Self { start: Instant::now(), resumed_at, backlog, writer: Some((entries, thread)) })
    }

    /// Notes a request that has ended, unless it has no prompt. It never blocks: if the disk is behind, the request is
    /// left out and the log says so. `chunks` stands in for the response's length if `usage` does not give it.
    pub fn record(&self, arrived: Instant, prompt: &Prompt, usage: Usage, chunks: u32) {
        let blocks = prompt.blocks().len();
        let Some((entries, _)) = self.writer.as_ref().filter(|_| blocks > 0) else { return };
        let at = self.resumed_at + arrived.saturating_duration_since(self.start);
        let entry = || Entry { at, prompt: prompt.clone(), usage, chunks };
        let queued = self.backlog.blocks.fetch_add(blocks, Ordering::Relaxed);
        if queued > MAX_QUEUED_BLOCKS || entries.try_send(entry()).is_err() {
            self.backlog.blocks.fetch_sub(blocks, Ordering::Relaxed);
            self.backlog.overflowed.store(true, Ordering::Relaxed);
        }
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        if let Some((entries, thread)) = self.writer.take() {
            drop(entries);
            let _ = thread.join();
        }
    }
}

/// The length of a recording, and the time of its last line.
fn end_of(file: &File) -> anyhow::Result<(u64, Duration)> {
    let length = file.metadata()?.len();
    if length == 0 {
        return Ok((0, Duration::ZERO));
    }
    let mut tail = vec![0; length.min(MAX_LINE_BYTES) as usize];
    file.read_exact_at(&mut tail, length.saturating_sub(MAX_LINE_BYTES))?;
    let line = tail.strip_suffix(b"\n").and_then(|lines| lines.rsplit(|&byte| byte == b'\n').next());
    let last: MooncakeRecord<u64> =
        line.and_then(|line| serde_json::from_slice(line).ok()).context("it holds something other than a recording")?;
    Ok((length, Duration::from_millis(last.timestamp)))
}

fn write(queue: mpsc::Receiver<Entry>, backlog: &Backlog, mut file: File, mut written: u64, mut fault: Fault) {
    let mut namer = Namer::default();
    for Entry { at, prompt, usage, chunks } in queue {
        backlog.blocks.fetch_sub(prompt.blocks().len(), Ordering::Relaxed);
        let input_length = usage.prompt_tokens.unwrap_or(prompt.bytes() / BYTES_PER_TOKEN);
        // A server's count is not trusted to size anything: a token takes at least a byte, or comes from a template.
        let input_length = input_length.clamp(1, prompt.bytes().saturating_add(1 << 20));
        let record = MooncakeRecord {
            timestamp: at.as_millis() as u64,
            input_length,
            output_length: usage.output_tokens.unwrap_or(chunks),
            hash_ids: namer.name(&prompt, input_length),
        };
        let mut append = || {
            let line = serde_json::to_string(&record)? + "\n";
            // Half a line, as a full disk leaves, would spoil the whole file.
            file.write_all(line.as_bytes()).inspect_err(|_| drop(file.set_len(written)))?;
            written += line.len() as u64;
            ensure!(!backlog.overflowed.swap(false, Ordering::Relaxed), "the disk is too slow: requests were left out");
            Ok(())
        };
        fault.observe(append());
    }
}

/// Gives a prompt an id for each 512 tokens. Only its bytes and its total of tokens are known, so where the boundaries
/// fall is a guess. The guess is remembered, so that prompts that share a prefix share its ids.
#[derive(Default)]
struct Namer {
    /// SipHash under a random key that is written nowhere, so that nobody can test a guess at a prompt.
    salt: RandomState,
    /// For a block of a fingerprint that holds a boundary: how many ids the prompt has up to there.
    recent: HashMap<u64, u32>,
    older: HashMap<u64, u32>,
}

impl Namer {
    fn name(&mut self, prompt: &Prompt, tokens: u32) -> Vec<u64> {
        if self.recent.len() >= BOUNDARIES_KEPT {
            self.older = std::mem::take(&mut self.recent);
        }
        let (blocks, whole) = (prompt.blocks(), tokens / BLOCK_TOKENS);
        let known = |hash| self.recent.get(hash).or(self.older.get(hash)).copied();
        let mut counts: Vec<_> = blocks.iter().map(|block| known(&block.hash)).collect();

        // Past the last known boundary, the remaining tokens are spread evenly over the remaining bytes.
        let last_known =
            counts.iter().enumerate().rev().find_map(|(at, count)| Some((at + 1, blocks[at].end, (*count)?)));
        let (first_new, known_bytes, known_count) = last_known.unwrap_or_default();
        let new_tokens = u64::from(tokens.saturating_sub(known_count * BLOCK_TOKENS));
        for (block, count) in blocks.iter().zip(&mut counts).skip(first_new) {
            let so_far = new_tokens * u64::from(block.end - known_bytes) / u64::from(prompt.bytes() - known_bytes);
            *count = Some(known_count + so_far as u32 / BLOCK_TOKENS);
        }

        let id = |hash: u64, place: usize| self.salt.hash_one((hash, place)) >> (u64::BITS - ID_BITS);
        let mut ids = vec![];
        for (block, count) in blocks.iter().zip(counts).filter_map(|(block, count)| Some((block, count?))) {
            if count as usize > ids.len() {
                self.recent.insert(block.hash, count);
                ids.extend((ids.len()..count.min(whole) as usize).map(|place| id(block.hash, place)));
            }
        }
        let last = blocks.last().map_or(0, |block| block.hash);
        ids.extend((ids.len()..tokens.div_ceil(BLOCK_TOKENS) as usize).map(|place| id(last, place)));
        ids
    }
}

#[cfg(test)]
mod tests {
    use usher_sim::Trace;

    use super::*;

    /// A conversation's first `blocks` blocks.
    fn prompt(conversation: u64, blocks: u64) -> Prompt {
        Prompt::chain(conversation, (0..blocks).map(|piece| (piece, 512)))
    }

    #[test]
    fn a_recording_replays_in_order_of_arrival_with_its_prefixes_shared() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let recorder = Recorder::create(file.path()).unwrap();
        let at = |seconds| recorder.start + Duration::from_secs(seconds);
        let usage = |tokens| Usage { prompt_tokens: Some(tokens), output_tokens: Some(7), ..Usage::default() };
        recorder.record(at(2), &prompt(2, 40), Usage::default(), 9);
        recorder.record(at(1), &prompt(1, 40), usage(6000), 1);
        // The next turn has fewer tokens to the byte.
        recorder.record(at(3), &prompt(1, 80), usage(10_000), 1);
        recorder.record(at(4), &Prompt::default(), usage(1), 1);
        drop(recorder);

        let Trace::Arrivals(turns) = Trace::open(file.path(), |path| std::fs::read_to_string(path)).unwrap() else {
            panic!("not arrivals")
        };
        let outline = turns.iter().map(|turn| (turn.pause.as_secs(), turn.prompt.tokens(), turn.output_tokens));
        assert_eq!(outline.collect::<Vec<_>>(), [(0, 6000, 7), (1, 5120, 9), (2, 10_000, 7)]);
        let shared =
            |a: usize, b: usize| turns[a].prompt.blocks().zip(turns[b].prompt.blocks()).filter(|(a, b)| a == b);
        assert_eq!((shared(0, 2).count(), shared(0, 1).count()), (6000 / 512, 0));
    }

    #[test]
    fn two_recordings_of_one_prompt_have_no_id_in_common() {
        let [a, b] = [(); 2].map(|()| Namer::default().name(&prompt(1, 40), 5000));
        assert!(a.len() == 10 && a.iter().all(|id| !b.contains(id)));
    }

    #[test]
    fn ids_cover_the_tokens_whatever_counts_servers_give_for_one_prefix() {
        let mut namer = Namer::default();
        for (blocks, tokens) in [(40, 5000), (40, 100), (41, 90_000), (1, 3000), (80, 512), (40, 5000)] {
            assert_eq!(namer.name(&prompt(1, blocks), tokens).len() as u32, tokens.div_ceil(512));
        }
    }

    #[test]
    fn a_restart_continues_the_recording() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for _ in 0..3 {
            let recorder = Recorder::create(file.path()).unwrap();
            recorder.record(recorder.start + Duration::from_secs(5), &prompt(1, 4), Usage::default(), 1);
        }
        let text = std::fs::read_to_string(&file).unwrap();
        let times = text.lines().map(|line| serde_json::from_str::<MooncakeRecord<u64>>(line).unwrap().timestamp);
        assert_eq!(times.collect::<Vec<_>>(), [5000, 10_000, 15_000]);
    }

    #[test]
    fn another_kind_of_file_is_left_alone() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "{}\n").unwrap();
        assert!(Recorder::create(file.path()).unwrap_err().to_string().contains("cannot record to"));
        assert_eq!(std::fs::read_to_string(&file).unwrap(), "{}\n");
    }
}
