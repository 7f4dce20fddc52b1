//! The tokens that a request is charged for.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    response::{End, Usage},
    stored::ResponseKey,
};

/// Who is charged for a request, and what is expected of it in case its response does not say.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Account {
    pub tenant: Option<String>,
    pub model: Option<String>,
    pub work: Work,
    pub streams: bool,
    pub prompt_tokens: u32,
    pub cached_tokens: u32,
    /// Whether another pod prefills the request.
    pub is_split: bool,
    pub pace: Option<Pace>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Work {
    /// The server answers without its engine.
    #[default]
    Nothing,
    Inference,
    /// The engine goes on after it has answered, and only a later read may show what that took.
    Background,
    /// The request reads a stored response. Its counts are those of the request that made it.
    Read {
        key: ResponseKey,
        may_be_uncounted: bool,
    },
}

/// How quickly a response is expected to be written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pace {
    pub first_token: Duration,
    pub per_token: Duration,
    pub max_tokens: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Count {
    pub tokens: u32,
    /// Whether the response did not say.
    pub is_estimate: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub input: Count,
    /// A part of the input.
    pub cached: Count,
    pub output: Count,
}

impl Counts {
    pub fn by_kind(self) -> [(&'static str, Count); 3] {
        [("input", self.input), ("cached", self.cached), ("output", self.output)]
    }
}

impl Account {
    /// The request's model. A read of a stored response names none, and takes the one that the response `names`.
    pub fn name_model(&mut self, names: Option<&str>) -> Option<&str> {
        if let Work::Read { may_be_uncounted: true, .. } = self.work {
            self.model = names.map(String::from);
        }
        self.model.as_deref()
    }

    /// The counts of a response, with the cached tokens that its prefill pod found.
    pub fn usage(&self, end: &End, prefill: Option<&End>) -> Usage {
        let Usage { prompt_tokens, cached_tokens, .. } = end.usage;
        let cached_tokens = match prefill {
            Some(prefill) if prefill.status == 200 => prefill.usage.cached_tokens,
            // An older decoder reports as cached all that it was sent, which is the prompt but for its last token.
            None if self.is_split => cached_tokens.filter(|cached| Some(cached.saturating_add(1)) < prompt_tokens),
            _ => cached_tokens,
        };
        Usage { cached_tokens, ..end.usage }
    }

    /// What a request that reached an endpoint has used. `None` if that is nothing.
    pub fn counts(&self, end: &End, prefill: Option<&End>) -> Option<Counts> {
        let is_inference = match self.work {
            Work::Nothing => end.is_websocket() && end.usage != Usage::default(),
            Work::Inference | Work::Background => true,
            Work::Read { .. } => false,
        };
        (is_inference && (end.has_output || end.was_cut_off())).then(|| self.complete(self.usage(end, prefill), end))
    }

    /// Fills in what `usage` lacks.
    pub fn complete(&self, usage: Usage, end: &End) -> Counts {
        let count = |reported: Option<u32>, estimate| Count {
            tokens: reported.unwrap_or(estimate),
            is_estimate: reported.is_none(),
        };
        let input = count(usage.prompt_tokens, self.prompt_tokens);
        let unseen = self.pace.filter(|_| !self.streams && !end.has_output);
        let output = unseen.map_or(end.estimated_output_tokens, |pace| pace.tokens_after(end.duration));
        Counts {
            input,
            cached: count(usage.cached_tokens, self.cached_tokens.min(input.tokens)),
            output: count(usage.output_tokens, output),
        }
    }
}

impl Pace {
    fn tokens_after(self, time: Duration) -> u32 {
        let decoding = time.saturating_sub(self.first_token);
        (decoding.div_duration_f64(self.per_token) as u32).min(self.max_tokens)
    }
}
