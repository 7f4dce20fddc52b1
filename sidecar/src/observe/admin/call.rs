//! A request to either listener, and what can be wrong with it. Routes are matched by hand, since warp's rejections
//! cannot say which methods a path takes or what a parameter should have been.

use std::{fmt, sync::Arc, time::Duration};

use bytes::{Buf, Bytes};
use futures::{Stream, StreamExt as _, TryStreamExt as _, stream::BoxStream};
use http::{HeaderMap, HeaderValue, Method, StatusCode, header, uri::Authority};
use serde::Serialize;
use warp::{
    Filter as _, Reply as _,
    filters::{BoxedFilter, path::FullPath},
    reply::{self, Response},
};

use super::State;
use crate::observe::telemetry::clip;

const BODY_DEADLINE: Duration = Duration::from_secs(30);

pub type Answer = Result<Response, Problem>;

pub struct Call {
    /// `HEAD` is taken for `GET`: the server leaves the body out.
    pub method: Method,
    path: FullPath,
    query: Vec<(String, String)>,
    pub host: Option<Authority>,
    pub headers: HeaderMap,
    body: BoxStream<'static, Result<Bytes, warp::Error>>,
}

#[derive(Debug)]
pub struct Problem {
    status: StatusCode,
    message: String,
    allow: Option<&'static str>,
}

/// Gives every request to `answer`.
pub fn routes<F>(
    state: Arc<State>,
    answer: impl Fn(Arc<State>, Call) -> F + Clone + Send + Sync + 'static,
) -> BoxedFilter<(Response,)>
where
    F: Future<Output = Answer> + Send + 'static,
{
    let head = warp::method().and(warp::path::full()).and(warp::query()).and(warp::host::optional());
    let call = head.and(warp::header::headers_cloned()).and(warp::body::stream().map(chunks)).map(
        |method, path, query, host, headers, body| {
            let method = if method == Method::HEAD { Method::GET } else { method };
            Call { method, path, query, host, headers, body }
        },
    );
    call.then(move |call| answer(state.clone(), call)).map(finish).boxed()
}

fn chunks(
    body: impl Stream<Item = Result<impl Buf, warp::Error>> + Send + 'static,
) -> BoxStream<'static, Result<Bytes, warp::Error>> {
    body.map_ok(|mut chunk| chunk.copy_to_bytes(chunk.remaining())).boxed()
}

fn finish(answer: Answer) -> Response {
    let mut response = answer.unwrap_or_else(|Problem { status, message, allow }| {
        let mut response = reply::with_status(json(&serde_json::json!({"error": message})), status).into_response();
        response.headers_mut().extend(allow.map(|methods| (header::ALLOW, HeaderValue::from_static(methods))));
        response
    });
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response.headers_mut().insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

pub fn json(value: &impl Serialize) -> Response {
    reply::json(value).into_response()
}

impl Call {
    pub fn path(&self) -> &str {
        self.path.as_str()
    }

    /// The values of `names` in the query, which may hold nothing else.
    pub fn parameters<const N: usize>(&self, names: [&str; N]) -> Result<[Option<&str>; N], Problem> {
        let mut values = [None; N];
        for (name, value) in &self.query {
            let Some(position) = names.iter().position(|known| known == name) else {
                let known = if N == 0 { "none".into() } else { names.join(", ") };
                return Err(Problem::invalid(format!("unknown parameter {:?}: this route takes {known}", clip(name))));
            };
            if values[position].replace(value.as_str()).is_some() {
                return Err(Problem::invalid(format!("the parameter {name} is given twice")));
            }
        }
        Ok(values)
    }

    pub async fn body(&mut self, limit: usize) -> Result<Bytes, Problem> {
        let read = async {
            let mut body = Vec::new();
            while let Some(chunk) = self.body.next().await {
                let chunk = chunk.map_err(|error| Problem::invalid(format!("the body broke off: {error}")))?;
                if body.len() + chunk.len() > limit {
                    return Err(Problem::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is over {limit} bytes")));
                }
                body.extend_from_slice(&chunk);
            }
            Ok(body.into())
        };
        let late = |_| Problem::new(StatusCode::REQUEST_TIMEOUT, format!("no whole body within {BODY_DEADLINE:?}"));
        tokio::time::timeout(BODY_DEADLINE, read).await.map_err(late)?
    }

    /// The answer to a call that matched none of `routes`, which are paths and their methods.
    pub fn unmatched(&self, routes: &[(&str, &'static str)]) -> Problem {
        match routes.iter().find(|(path, _)| *path == self.path()) {
            Some(&(path, methods)) => Problem {
                allow: Some(methods),
                ..Problem::new(StatusCode::METHOD_NOT_ALLOWED, format!("{path} takes {methods}"))
            },
            None => {
                let paths: Vec<_> = routes.iter().map(|(path, _)| *path).collect();
                Problem::new(StatusCode::NOT_FOUND, format!("no such route: this port has {}", paths.join(", ")))
            }
        }
    }
}

impl Problem {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), allow: None }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }
}

/// A call's headers and body may hold credentials and prompts.
impl fmt::Debug for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call").field("method", &self.method).field("path", &self.path).finish_non_exhaustive()
    }
}
