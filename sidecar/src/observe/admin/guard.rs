//! Keeps other web sites away from the debug listener, which has no authentication and is opened in browsers.

use std::net::IpAddr;

use http::{Method, StatusCode, header};

use super::call::{Call, Problem};

pub fn check(call: &Call, on_loopback: bool) -> Result<(), Problem> {
    let forbid = |message| Err(Problem::new(StatusCode::FORBIDDEN, message));
    // A site can point its own name at 127.0.0.1, and would then be allowed to read the responses.
    if on_loopback && call.host.as_ref().is_some_and(|host| !is_local(host.host())) {
        return forbid("the debug listener is on loopback, so the Host header must be localhost or a loopback address");
    }
    if call.method != Method::GET && is_cross_site(call) {
        return forbid("a page of another origin may not send this request");
    }
    Ok(())
}

fn is_local(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host.eq_ignore_ascii_case("localhost") || address.is_ok_and(|ip| ip.to_canonical().is_loopback())
}

/// Programs other than browsers send neither header.
fn is_cross_site(call: &Call) -> bool {
    if let Some(site) = call.headers.get("sec-fetch-site") {
        return site != "same-origin";
    }
    call.headers.get(header::ORIGIN).is_some_and(|origin| {
        let origin = origin.to_str().ok().and_then(|origin| origin.split_once("://"));
        origin.zip(call.host.as_ref()).is_none_or(|((_, origin), host)| *host != origin)
    })
}
