//! The filter's configuration: the JSON in Envoy's `configuration` field.

use std::{
    num::{NonZeroU32, NonZeroU64},
    time::Duration,
};

use serde::Deserialize;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The Envoy cluster that leads to the sidecar.
    pub cluster: String,
    /// The one that has the prefillers.
    pub pool_cluster: String,
    /// Answer 503 when the sidecar gives no verdict, rather than let Envoy choose.
    pub fail_closed: bool,
    /// Ask without the body, for hosts that cannot show a filter the body while it holds the headers.
    pub headers_only: bool,
    /// To the host, zero would mean no timeout.
    pub timeout_ms: NonZeroU32,
    /// A larger body goes on unread.
    pub inspect_limit_bytes: NonZeroU64,
    /// How many bytes of bodies one worker may hold for inspection.
    pub buffer_budget_bytes: NonZeroU64,
    /// The memory that Envoy may use. The bodies that all workers hold get a share of it.
    pub memory_limit_bytes: NonZeroU64,
    /// Leave the facts of each pick where an access log can read them.
    pub annotate: bool,
    /// From a request's arrival to the end of its response.
    pub request_timeout_ms: Option<NonZeroU64>,
    /// From sending a streamed request to its first token.
    pub first_token_timeout_ms: Option<NonZeroU64>,
    /// Between two chunks of a stream, after its first token.
    pub stream_idle_timeout_ms: Option<NonZeroU64>,
    /// Envoy gives a request that fails before any output a second attempt.
    pub retry_failed: bool,
    /// Act only as a [`Gate`](crate::Gate), among Envoy's upstream filters.
    pub gate: bool,
    /// Set by the sidecar while requests need a key, so that none gets in if `settings` cannot be read.
    pub needs_key: bool,
    /// Raised by the sidecar each time it has the filter loaded afresh.
    pub generation: u64,
    /// The sidecar's last settings in hex, for an Envoy that starts while the sidecar is down.
    pub settings: String,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            cluster: "usher_sidecar".into(),
            pool_cluster: "usher_pool".into(),
            fail_closed: false,
            headers_only: false,
            timeout_ms: NonZeroU32::new(1000).unwrap_or(NonZeroU32::MAX),
            inspect_limit_bytes: NonZeroU64::new(usher_wire::INSPECT_LIMIT_BYTES as u64).unwrap_or(NonZeroU64::MAX),
            buffer_budget_bytes: NonZeroU64::new(usher_wire::BUFFER_BUDGET_BYTES as u64).unwrap_or(NonZeroU64::MAX),
            memory_limit_bytes: NonZeroU64::new(4 << 30).unwrap_or(NonZeroU64::MAX),
            annotate: false,
            request_timeout_ms: None,
            first_token_timeout_ms: None,
            stream_idle_timeout_ms: None,
            retry_failed: false,
            gate: false,
            needs_key: false,
            generation: 0,
            settings: String::new(),
        }
    }
}

impl Config {
    /// An empty configuration gives the defaults. The error names the field.
    pub fn parse(json: &[u8]) -> Result<Self, String> {
        let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json).trim_ascii();
        if json.is_empty() {
            return Ok(Self::default());
        }
        let mut reader = serde_json::Deserializer::from_slice(json);
        let config: Self = serde_path_to_error::deserialize(&mut reader).map_err(|error| error.to_string())?;
        reader.end().map_err(|error| error.to_string())?;
        if config.cluster.is_empty() {
            return Err("cluster: must name the Envoy cluster of the sidecar".into());
        }
        if config.inspect_limit_bytes.get() > usher_wire::MAX_BODY_BYTES {
            return Err(format!("inspect_limit_bytes: the sidecar takes {} at most", usher_wire::MAX_BODY_BYTES));
        }
        Ok(config)
    }

    pub fn has_deadlines(&self) -> bool {
        self.request_timeout_ms.or(self.first_token_timeout_ms).or(self.stream_idle_timeout_ms).is_some()
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_millis(self.timeout_ms.get().into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_means_the_defaults() {
        for json in ["", " \r\n", "{}", "\u{feff}{}"] {
            assert_eq!(Config::parse(json.as_bytes()), Ok(Config::default()));
        }
    }

    #[test]
    fn an_error_names_its_field() {
        let cases = [
            ("timeout_ms", "0"),
            ("timeout_ms", r#""1s""#),
            ("fail_closed", r#""yes""#),
            ("fail_close", "true"),
            ("cluster", r#""""#),
            ("inspect_limit_bytes", "9999999999"),
        ];
        for (field, value) in cases {
            let error = Config::parse(format!(r#"{{"{field}": {value}}}"#).as_bytes()).unwrap_err();
            assert!(error.starts_with(field), "{error}");
        }
    }
}
