//! How many tokens to reserve for a request, going by its tenant's earlier ones.

/// For a request that sets no limit, until one of its tenant's responses has ended by itself.
const UNKNOWN_OUTPUT: f64 = 1024.0;
/// The first response to end is among the shortest, so others are expected to be so many times as long.
const FIRST_MARGIN: f64 = 4.0;
/// What is left of the earlier requests' weight with each new one.
const DECAY: f64 = 0.9;

/// What is known of a request on its arrival.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Size {
    pub prompt_bytes: u32,
    /// 0 for a request that generates nothing.
    pub choices: u32,
    /// For each choice.
    pub max_output_tokens: Option<u32>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Estimator {
    /// Decaying sums of what prompts were charged, and of their sizes.
    input_tokens: f64,
    input_bytes: f64,
    /// The longest of the recent responses. Clients often ask for far more than they get.
    longest_output: Option<f64>,
    pub has_seen_output: bool,
}

/// Few texts have more than a token for two bytes.
impl Default for Estimator {
    fn default() -> Self {
        Self { input_tokens: 500.0, input_bytes: 1000.0, longest_output: None, has_seen_output: false }
    }
}

impl Estimator {
    pub fn tokens(&self, size: Size) -> u64 {
        let asked = size.max_output_tokens.map(f64::from);
        let output = self.longest_output.or(asked).unwrap_or(UNKNOWN_OUTPUT).min(asked.unwrap_or(f64::INFINITY));
        // Short prompts are mostly their template, which a long one does not repeat.
        let per_byte = (self.input_tokens / self.input_bytes).min(1.0);
        (f64::from(size.prompt_bytes) * per_byte + f64::from(size.choices) * output).ceil().min(u32::MAX.into()) as u64
    }

    /// Takes the counts of a response that came whole.
    pub fn learn(&mut self, size: Size, input: u64, output: u64) {
        if size.prompt_bytes > 0 {
            self.input_tokens = self.input_tokens * DECAY + input as f64;
            self.input_bytes = self.input_bytes * DECAY + f64::from(size.prompt_bytes);
        }
        let Some(each) = output.checked_div(size.choices.into()).map(|each| each as f64) else { return };
        self.has_seen_output = true;
        let was_cut = size.max_output_tokens.is_some_and(|limit| each >= f64::from(limit));
        self.longest_output = match self.longest_output {
            // That says only how long a response is at least.
            longest if was_cut => longest.map(|longest| longest.max(each)),
            Some(longest) => Some(each.max(longest * DECAY)),
            None => Some(each * FIRST_MARGIN),
        };
    }
}
