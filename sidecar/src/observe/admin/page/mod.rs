//! The live page: one document that loads nothing else, and asks the JSON routes for what it shows.

use http::header;
use warp::{
    Reply as _,
    reply::{self, Response},
};

const DOCUMENT: &str = include_str!("index.html");
const STYLE: &str = include_str!("style.css");
const SCRIPT: &str = concat!(
    include_str!("view.js"),
    include_str!("settings.js"),
    include_str!("chart.js"),
    include_str!("times.js"),
    include_str!("groups.js"),
    include_str!("summary.js"),
    include_str!("pods.js"),
    include_str!("list.js"),
    include_str!("picks.js"),
    include_str!("live.js")
);

pub fn answer() -> Response {
    // The document holds no one's text, so the nonce is a second line of defence only.
    let nonce = format!("{:032x}", fastrand::u128(..));
    let assets =
        format!(r#"<style nonce="{nonce}">{STYLE}</style><script nonce="{nonce}" type="module">{SCRIPT}</script>"#);
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; connect-src 'self'; img-src data:; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    );
    let document = reply::html(DOCUMENT.replace("<!-- assets -->", &assets));
    reply::with_header(document, header::CONTENT_SECURITY_POLICY, policy).into_response()
}
