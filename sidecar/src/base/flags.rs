//! Parsers for the values of flags, whose errors show what is expected.

use std::{
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

/// No setting needs more, and adding much more to a clock would overflow it.
const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);

/// `--pool-name` can also be given as `USHER_POOL_NAME`.
pub fn variable_name(flag: &str) -> String {
    format!("USHER_{}", flag.to_uppercase().replace('-', "_"))
}

/// An address to listen on: `IP:PORT`, `localhost:PORT`, or `:PORT` for every address.
pub fn address(text: &str) -> Result<SocketAddr, String> {
    let on = |ip: Ipv4Addr, port: &str| Some(SocketAddr::from((ip, port.parse().ok()?)));
    let address = match text.split_once(':') {
        Some(("", port)) => on(Ipv4Addr::UNSPECIFIED, port),
        Some(("localhost", port)) => on(Ipv4Addr::LOCALHOST, port),
        _ => text.parse().ok(),
    };
    address.ok_or_else(|| "expected IP:PORT, such as 127.0.0.1:8080 or [::]:8080".into())
}

/// A duration, such as `500ms` or `1m30s`.
pub fn duration(text: &str) -> Result<Duration, String> {
    let duration =
        humantime::parse_duration(text).map_err(|error| format!("{error}; expected a duration such as 5s"))?;
    (duration <= LONGEST).then_some(duration).ok_or_else(|| "must be a year at most".into())
}

/// A duration above zero.
pub fn period(text: &str) -> Result<Duration, String> {
    Some(duration(text)?).filter(|period| !period.is_zero()).ok_or_else(|| "must be more than zero".into())
}

/// A [`period`] in the config file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize, serde::Serialize)]
#[serde(try_from = "String")]
pub struct Period(#[serde(serialize_with = "show")] pub Duration);

impl TryFrom<String> for Period {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        period(&text).map(Self)
    }
}

/// A size above zero, as Kubernetes writes it: `1048576`, `512Mi`, `1G`.
pub fn bytes(text: &str) -> Result<u64, String> {
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let unit: Option<u64> = match unit.trim().trim_end_matches('B') {
        "" => Some(1),
        "k" | "K" => Some(1_000),
        "M" => Some(1_000_000),
        "G" => Some(1_000_000_000),
        "Ki" => Some(1 << 10),
        "Mi" => Some(1 << 20),
        "Gi" => Some(1 << 30),
        _ => None,
    };
    let size = unit.zip(number.parse().ok()).and_then(|(unit, number)| unit.checked_mul(number));
    size.filter(|&size| size > 0).ok_or_else(|| "expected a size above zero, such as 512Mi or 4Gi".into())
}

/// For `deserialize_with`: a [`duration`].
pub fn read<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    duration(&<String as serde::Deserialize>::deserialize(input)?).map_err(serde::de::Error::custom)
}

/// For `serialize_with`: a duration as it would be typed.
pub fn show<S: serde::Serializer>(duration: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&humantime::format_duration(*duration))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_read_as_people_write_them() {
        assert_eq!(address(":80"), address("0.0.0.0:80"));
        assert_eq!(address("localhost:80").unwrap().to_string(), "127.0.0.1:80");
        assert_eq!(address("[::1]:80").unwrap().to_string(), "[::1]:80");
        assert_eq!(
            [duration("1m30s"), duration("1.5s"), duration("0")],
            [90_000, 1500, 0].map(|ms| Ok(Duration::from_millis(ms)))
        );
        assert_eq!(
            [bytes("12"), bytes("2Ki"), bytes("1GB"), bytes("1 MiB")],
            [12, 2048, 1_000_000_000, 1 << 20].map(Ok)
        );
    }

    #[test]
    fn values_that_cannot_work_are_refused() {
        assert!(address("8080").is_err() && address("host:80").is_err());
        assert!(period("0s").is_err() && duration("5").is_err() && duration("9999years").is_err());
        assert!(bytes("0").is_err() && bytes("1.5Gi").is_err() && bytes("99999999999Gi").is_err());
    }
}
