//! Puts the requests of any file on one time line, and says how it read them.

use std::{collections::BTreeSet, time::Duration};

use super::{
    Reading,
    record::Flaw,
    time::{TimeUnit, Timestamp},
};
use crate::{Content, Turn};

const MAX_SPAN: Duration = Duration::from_secs(366 * 24 * 3600);
/// Requests a second. A trace outside this range more likely has another unit of time.
const PLAUSIBLE_RATE: std::ops::Range<f64> = 0.002..200.0;
const MODELS_NAMED: usize = 5;

/// A request, as its file has it.
pub(super) struct Arrival<P = Content> {
    pub line: usize,
    pub timestamp: Timestamp,
    pub model: Option<String>,
    pub prompt: P,
    pub output_tokens: u32,
}

pub(super) struct Arrivals<P = Content> {
    pub requests: Vec<Arrival<P>>,
    /// The unit of time that the file's format calls for.
    pub usual_unit: TimeUnit,
    /// What the user should know of how the file was read.
    pub notes: Vec<String>,
}

/// How sure the unit of time is.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Certainty {
    Known,
    Assumed,
    Ambiguous,
}

impl<P> Arrivals<P> {
    /// Gives the requests in order of time, the first at zero, and the notes.
    pub fn into_turns(mut self, reading: &Reading) -> Result<(Vec<Turn<P>>, Vec<String>), Flaw> {
        self.choose_model(reading.model.as_deref())?;
        let earliest = self.numbers().reduce(f64::min);
        let (unit, certainty) = reading.time_unit.map_or_else(|| self.unit(), |unit| (unit, Certainty::Known));

        let timed = self.requests.into_iter().map(|Arrival { line, timestamp, prompt, output_tokens, .. }| {
            let pause = match timestamp {
                Timestamp::Date(date) => date,
                Timestamp::Number(number) => unit
                    .duration(number)
                    .ok_or_else(|| Flaw::at(line, format!("timestamp {number} is not a time in {unit}")))?,
            };
            Ok((line, Turn { pause, prompt, output_tokens }))
        });
        let mut turns = rebase(timed.collect::<Result<_, _>>()?, earliest.map(|_| unit))?;
        if let (Some(_), [_, .., last]) = (earliest, &turns[..]) {
            self.notes.push(describe(unit, certainty, turns.len(), last.pause));
        }
        self.notes.extend(reading.most_requests.and_then(|most| keep_busiest(&mut turns, most)));
        Ok((turns, self.notes))
    }

    fn numbers(&self) -> impl Iterator<Item = f64> {
        self.requests.iter().filter_map(|request| request.timestamp.number())
    }

    fn unit(&self) -> (TimeUnit, Certainty) {
        let (Some(first), Some(last)) = (self.numbers().reduce(f64::min), self.numbers().reduce(f64::max)) else {
            return (self.usual_unit, Certainty::Known);
        };
        match (TimeUnit::of_date(first), self.usual_unit) {
            // The milliseconds from the 18th to the 29th day of a recording look like dates in seconds.
            (Some(TimeUnit::Seconds), TimeUnit::Milliseconds) if self.numbers().all(|time| time.fract() == 0.0) => {
                let fits = 1e3 * self.requests.len() as f64 / (last - first) < PLAUSIBLE_RATE.end;
                (if fits { TimeUnit::Milliseconds } else { TimeUnit::Seconds }, Certainty::Ambiguous)
            }
            (Some(unit), _) => (unit, Certainty::Known),
            (None, unit) => (unit, Certainty::Assumed),
        }
    }

    fn choose_model(&mut self, wanted: Option<&str>) -> Result<(), Flaw> {
        let models: BTreeSet<_> = self.requests.iter().filter_map(|request| request.model.as_deref()).collect();
        let mut names: Vec<_> = models.iter().take(MODELS_NAMED).map(|name| format!("{name:?}")).collect();
        names.extend((models.len() > MODELS_NAMED).then(|| format!("and {} more", models.len() - MODELS_NAMED)));
        let names = if names.is_empty() { "no model".into() } else { names.join(", ") };
        match wanted {
            Some(wanted) if !models.contains(wanted) => {
                return Err(Flaw::overall(format!("no request is for the model {wanted:?}; it names {names}")));
            }
            Some(_) => self.requests.retain(|request| request.model.as_deref() == wanted),
            None if models.len() > 1 => {
                self.notes.push(format!("its models ({names}) are replayed on one pool; --model keeps one of them"));
            }
            None => {}
        }
        Ok(())
    }
}

/// Takes turns in any order and from any epoch, each with its line. `unit` is that of times that were numbers.
fn rebase<P>(mut turns: Vec<(usize, Turn<P>)>, unit: Option<TimeUnit>) -> Result<Vec<Turn<P>>, Flaw> {
    turns.sort_by_key(|(_, turn)| turn.pause);
    let (first_line, start) = turns.first().map(|(line, turn)| (*line, turn.pause)).unwrap_or_default();
    let hint = unit.map(|unit| format!(", if timestamp is in {unit} (see --time-unit)")).unwrap_or_default();
    let rebase = |(line, turn): (usize, Turn<P>)| match turn.pause - start {
        pause if pause <= MAX_SPAN => Ok(Turn { pause, ..turn }),
        _ => Err(Flaw::at(line, format!("its time is over a year after that of line {first_line}{hint}"))),
    };
    turns.into_iter().map(rebase).collect()
}

/// Keeps the so many requests in a row that took the least time to come, and says so if that is not all.
fn keep_busiest<P>(turns: &mut Vec<Turn<P>>, most: usize) -> Option<String> {
    let all = Some(turns.len()).filter(|&all| all > most)?;
    let spans = turns.windows(most).map(|stretch| stretch[most - 1].pause - stretch[0].pause);
    let (first, span) = spans.enumerate().min_by_key(|&(_, span)| span)?;
    let start = turns[first].pause;
    *turns = turns.drain(first..first + most).map(|turn| Turn { pause: turn.pause - start, ..turn }).collect();
    let [span, start] = [span, start].map(rounded);
    Some(format!("of its {all} requests the busiest {most} are replayed, which came within {span}, from {start} on"))
}

fn rounded(time: Duration) -> humantime::FormattedDuration {
    let ms = if time.as_secs() < 10 { time.as_millis() as u64 } else { time.as_secs() * 1000 };
    humantime::format_duration(Duration::from_millis(ms))
}

fn describe(unit: TimeUnit, certainty: Certainty, requests: usize, span: Duration) -> String {
    let shown = rounded(span);
    let doubt = match certainty {
        Certainty::Ambiguous => {
            ". They could be seconds or milliseconds: if the unit is wrong, give --time-unit s or ms"
        }
        Certainty::Assumed if !PLAUSIBLE_RATE.contains(&(requests as f64 / span.as_secs_f64())) => {
            ". That is an unlikely rate: if the unit is wrong, give --time-unit s, ms, us or ns"
        }
        Certainty::Assumed | Certainty::Known => "",
    };
    format!("timestamps are read as {unit}, which puts {requests} requests in {shown}{doubt}")
}
