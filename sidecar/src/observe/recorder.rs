//! Writes live traffic as a Mooncake trace: times, lengths and salted hashes, and no text.

use std::{
    fs::File,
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
use serde::{Deserialize, Serialize};
use usher_picker::{Prompt, Request, Usage};

use super::trace_ids::Namer;
use crate::base::fault::Fault;

/// What may wait for a slow disk, in requests and in blocks of their prompts (16 MiB).
const MAX_QUEUED_REQUESTS: usize = 4096;
const MAX_QUEUED_BLOCKS: usize = 1 << 20;
/// More than the ids of the longest prompt take.
const MAX_LINE_BYTES: u64 = 16 << 20;
/// For a response that has no token counts.
const BYTES_PER_TOKEN: u32 = 4;

#[derive(Debug)]
struct Entry {
    at: Duration,
    model: Option<Arc<str>>,
    prompt: Arc<Prompt>,
    usage: Usage,
    estimated_output: u32,
}

/// Other tools read it as Mooncake's. The simulator prefers the finer `text_blocks`.
#[derive(Serialize, Deserialize)]
struct Line {
    /// In milliseconds.
    timestamp: u64,
    input_length: u32,
    output_length: u32,
    hash_ids: Vec<u64>,
    model: Option<Arc<str>>,
    #[serde(default)]
    text_blocks: Vec<(u32, u32)>,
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
        let shared = backlog.clone();
        let fault = Fault::new("recording the trace", path.display());
        let thread =
            thread::Builder::new().name("recorder".into()).spawn(move || write(queue, &shared, file, length, fault))?;
        Ok(Self { start: Instant::now(), resumed_at, backlog, writer: Some((entries, thread)) })
    }

    /// Notes a request that has ended, unless it has no prompt. It never blocks: if the disk is behind, the request is
    /// left out and the log says so. `estimated_output` counts only if `usage` lacks the response's length.
    pub fn record(
        &self,
        arrived: Instant,
        Request { prompt, model, .. }: &Request,
        usage: Usage,
        estimated_output: u32,
    ) {
        let blocks = prompt.blocks().len();
        let Some((entries, _)) = self.writer.as_ref().filter(|_| blocks > 0) else { return };
        let at = self.resumed_at + arrived.saturating_duration_since(self.start);
        let entry = || Entry { at, model: model.clone(), prompt: prompt.clone(), usage, estimated_output };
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
    let last: Line =
        line.and_then(|line| serde_json::from_slice(line).ok()).context("it holds something other than a recording")?;
    Ok((length, Duration::from_millis(last.timestamp)))
}

fn write(queue: mpsc::Receiver<Entry>, backlog: &Backlog, mut file: File, mut written: u64, mut fault: Fault) {
    let mut namer = Namer::default();
    for Entry { at, model, prompt, usage, estimated_output } in queue {
        backlog.blocks.fetch_sub(prompt.blocks().len(), Ordering::Relaxed);
        let input_length = usage.prompt_tokens.unwrap_or(prompt.bytes() / BYTES_PER_TOKEN);
        // A server's count is not trusted to size anything: a token takes at least a byte, or comes from a template.
        let input_length = input_length.clamp(1, prompt.bytes().saturating_add(1 << 20));
        let line = Line {
            timestamp: at.as_millis() as u64,
            input_length,
            output_length: usage.output_tokens.unwrap_or(estimated_output),
            hash_ids: namer.name(&prompt, input_length),
            model,
            text_blocks: namer.text_blocks(&prompt),
        };
        let mut append = || {
            let line = serde_json::to_string(&line)? + "\n";
            // Half a line, as a full disk leaves, would spoil the whole file.
            file.write_all(line.as_bytes()).inspect_err(|_| drop(file.set_len(written)))?;
            written += line.len() as u64;
            ensure!(!backlog.overflowed.swap(false, Ordering::Relaxed), "the disk is too slow: requests were left out");
            Ok(())
        };
        fault.observe(append());
    }
}

#[cfg(test)]
#[cfg(feature = "simulator")]
mod tests {
    use usher_sim::Trace;

    use super::*;

    /// A conversation's first `blocks` blocks.
    fn request(conversation: u64, blocks: u64) -> Request {
        let prompt = Prompt::chain(conversation, (0..blocks).map(|piece| (piece, 512))).into();
        Request { prompt, model: Some(format!("model {conversation}").into()), ..Request::default() }
    }

    #[test]
    fn a_recording_replays_in_order_of_arrival_with_its_prefixes_shared() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let recorder = Recorder::create(file.path()).unwrap();
        let at = |seconds| recorder.start + Duration::from_secs(seconds);
        let usage = |tokens| Usage { prompt_tokens: Some(tokens), output_tokens: Some(7), ..Usage::default() };
        recorder.record(at(2), &request(2, 40), Usage::default(), 9);
        recorder.record(at(1), &request(1, 40), usage(6000), 1);
        // The next turn has fewer tokens to the byte.
        recorder.record(at(3), &request(1, 80), usage(10_000), 1);
        recorder.record(at(4), &Request::default(), usage(1), 1);
        drop(recorder);

        let (Trace::Arrivals(turns), _) =
            Trace::open(file.path(), &Default::default(), |path| std::fs::File::open(path)).unwrap()
        else {
            panic!("not arrivals")
        };
        let outline = turns.iter().map(|turn| (turn.pause.as_secs(), turn.prompt.tokens(), turn.output_tokens));
        assert_eq!(outline.collect::<Vec<_>>(), [(0, 6000, 7), (1, 5120, 9), (2, 10_000, 7)]);
        let shared =
            |a: usize, b: usize| turns[a].prompt.blocks().zip(turns[b].prompt.blocks()).filter(|(a, b)| a == b);
        assert_eq!((shared(0, 2).count(), shared(0, 1).count()), (6000 / 16, 0));

        // Other tools have only `hash_ids` to go by.
        let text = std::fs::read_to_string(&file).unwrap();
        let lines: Vec<serde_json::Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        let ids = |line: usize| lines[line]["hash_ids"].as_array().unwrap();
        assert_eq!((&lines[0]["model"], ids(0).len()), (&"model 2".into(), 5120 / 512));
        let shared = |a, b| ids(a).iter().zip(ids(b)).take_while(|(a, b)| a == b).count();
        assert_eq!((shared(1, 2), shared(1, 0)), (6000 / 512, 0));
    }

    #[test]
    fn a_restart_continues_the_recording() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for _ in 0..3 {
            let recorder = Recorder::create(file.path()).unwrap();
            recorder.record(recorder.start + Duration::from_secs(5), &request(1, 4), Usage::default(), 1);
        }
        let text = std::fs::read_to_string(&file).unwrap();
        let times = text.lines().map(|line| serde_json::from_str::<Line>(line).unwrap().timestamp);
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
