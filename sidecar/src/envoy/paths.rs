//! `--path`: the paths that the traffic port forwards.

use serde_json::{Value, json};
use usher_api::engines::LLAMA_CPP;

const ALL: &str = "*";

pub fn parse(path: &str) -> Result<String, String> {
    let path = path.trim();
    let has_stray_star = path.trim_end_matches('*').split('/').any(|part| part != "*" && part.contains('*'));
    let is_valid = path == ALL || (path.starts_with('/') && !path.contains(['?', ' ']) && !has_stray_star);
    is_valid
        .then(|| path.into())
        .ok_or_else(|| "a path starts with /, has no query, and may have * at its end or as a whole part".into())
}

/// Whether llama.cpp's routes are there as they are by default, so that nobody has chosen to forward `/models` itself.
pub fn are_default(paths: &[String]) -> bool {
    paths.is_empty() || LLAMA_CPP.routes.iter().all(|(default, _)| paths.iter().any(|path| path == default))
}

/// The matchers on `:path`, which includes the query, that together admit these paths. None if all are admitted.
pub fn matchers(paths: &[String]) -> Vec<Value> {
    match paths {
        [] => usher_api::default_paths().flat_map(matchers_of).collect(),
        _ if paths.iter().any(|path| path == ALL) => Vec::new(),
        _ => paths.iter().flat_map(|path| matchers_of(path)).collect(),
    }
}

fn matchers_of(path: &str) -> Vec<Value> {
    let prefix = path.strip_suffix('*');
    let start = prefix.unwrap_or(path);
    if start.contains('*') {
        // A server would decode %2F to a slash.
        let parts: Vec<_> = start.split('*').map(|literal| format!(r"\Q{literal}\E")).collect();
        let rest = if prefix.is_some() { ".*" } else { r"(\?.*)?" };
        return vec![json!({"safe_regex": {"regex": parts.join("[^/?%]+") + rest}})];
    }
    match prefix {
        Some(prefix) => vec![json!({"prefix": prefix})],
        None => vec![json!({"exact": path}), json!({"prefix": format!("{path}?")})],
    }
}
