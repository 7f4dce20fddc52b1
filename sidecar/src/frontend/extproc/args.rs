//! The flags of the ext_proc front end. Those that the Go endpoint picker has too keep its names and defaults.

use std::{net::IpAddr, path::PathBuf};

use clap::{ArgAction, value_parser};
use serde::Serialize;

use super::attributes::Attribute;

#[derive(Clone, Debug, clap::Args, Serialize)]
#[serde(rename_all = "camelCase")]
#[group(skip)]
#[command(next_help_heading = "Endpoint picker for a gateway (ext_proc)")]
pub struct Args {
    /// Speak Envoy's ext_proc on this port, usually 9002
    #[arg(long, value_name = "PORT")]
    pub grpc_port: Option<u16>,
    /// The address of both gRPC ports; :: is every address, IPv6 too
    #[arg(long, value_name = "IP", default_value = "0.0.0.0")]
    pub grpc_bind: IpAddr,
    /// The port for gRPC health checks without TLS
    #[arg(long, value_name = "PORT", default_value_t = 9003)]
    pub grpc_health_port: u16,
    /// How many endpoints to name, best first. A gateway that routes by ORIGINAL_DST takes only one
    #[arg(long, value_name = "COUNT", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u8).range(1..=usher_wire::ATTEMPTS as i64))]
    pub grpc_destinations: u8,
    /// Send requests to this port of the chosen pod, and name the chosen port to llm-d's routing sidecar there
    #[arg(long, value_name = "PORT", value_parser = value_parser!(u16).range(1..))]
    pub grpc_primary_port: Option<u16>,
    /// Leave a figure in the gateway's metadata: an expression of CEL over a response's `usage`
    #[arg(long = "grpc-attribute", value_name = "[NAMESPACE:]NAME=EXPRESSION")]
    pub grpc_attributes: Vec<Attribute>,
    /// How a gateway sends request bodies, if it does not say so itself
    #[arg(long, value_name = "MODE", default_value = "full-duplex-streamed")]
    pub grpc_body_mode: BodyMode,
    /// Pick from the whole pool, even if the gateway names a subset
    #[arg(long, value_name = "BOOL", default_value_t = false, action = ArgAction::Set)]
    #[arg(num_args = 0..=1, default_missing_value = "true")]
    pub disable_endpoint_subset_filter: bool,
    /// Serve ext_proc over TLS
    #[arg(long, value_name = "BOOL", default_value_t = true, action = ArgAction::Set)]
    #[arg(num_args = 0..=1, default_missing_value = "true")]
    pub secure_serving: bool,
    /// A folder with tls.crt and tls.key, reloaded when they change [default: a self-signed certificate]
    #[arg(long, value_name = "DIR")]
    pub cert_path: Option<PathBuf>,
    /// The oldest version of TLS to accept
    #[arg(long, value_name = "VERSION", default_value = "VersionTLS12")]
    pub tls_min_version: TlsVersion,
    /// The only cipher suites to accept for TLS 1.2, by their IANA names
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    pub tls_cipher_suites: Vec<String>,
}

/// How the gateway sends a body, and so how it must be answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum BodyMode {
    FullDuplexStreamed,
    Buffered,
    Streamed,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize)]
#[value(rename_all = "verbatim")]
pub enum TlsVersion {
    // A floor below 1.2 is met too, since nothing older is ever offered.
    #[value(aliases = ["VersionTLS10", "VersionTLS11"])]
    VersionTLS12,
    VersionTLS13,
}
