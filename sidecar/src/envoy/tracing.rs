//! Where Envoy's own tracer sends its spans.

use std::str::FromStr;

use http::Uri;
use serde::Serialize;

const GRPC_PORT: u16 = 4317;

#[derive(Clone, Debug, Serialize)]
pub struct Collector {
    host: String,
    port: u16,
    pub tls: bool,
    /// The whole URL, if spans go by HTTP.
    url: Option<String>,
}

impl FromStr for Collector {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "expected a URL such as http://collector:4317, or https://collector:4318/v1/traces";
        let url: Uri = text.trim().parse().map_err(|_| EXPECTED)?;
        let tls = match url.scheme_str() {
            Some("http") => false,
            Some("https") => true,
            _ => return Err(EXPECTED),
        };
        let has_path = url.path() != "/";
        let usual_port = if tls {
            443
        } else if has_path {
            80
        } else {
            GRPC_PORT
        };
        let host = url.host().ok_or(EXPECTED)?.trim_matches(['[', ']']).into();
        Ok(Self { host, port: url.port_u16().unwrap_or(usual_port), tls, url: has_path.then(|| url.to_string()) })
    }
}

pub fn percent(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().trim_end_matches('%').parse().ok();
    number.filter(|number| (0.0..=100.0).contains(number)).ok_or("expected a number from 0 to 100")
}
