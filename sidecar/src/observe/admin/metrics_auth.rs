//! `--metrics-endpoint-auth`: the API server says who may read `/metrics`, as it does for the Go picker.

use std::time::Duration;

use anyhow::Context as _;
use http::{HeaderMap, StatusCode, header::AUTHORIZATION};
use k8s_openapi::api::{
    authentication::v1::{TokenReview, TokenReviewSpec},
    authorization::v1::{NonResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec},
};
use kube::{Api, api::PostParams};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::base::{
    fault::Fault,
    kubernetes::{self, Problem},
};

const TIMEOUT: Duration = Duration::from_secs(10);
/// Anyone can ask, and must not be able to flood the API server through usher.
const REVIEWS_AT_ONCE: usize = 2;

/// The status and the message of a refusal.
type Denial = (StatusCode, &'static str);
const UNKNOWN: Denial = (StatusCode::UNAUTHORIZED, "a Kubernetes bearer token is needed (--metrics-endpoint-auth)");
const FORBIDDEN: Denial = (StatusCode::FORBIDDEN, "this account may not get the non-resource URL /metrics");
const UNDECIDED: Denial = (StatusCode::SERVICE_UNAVAILABLE, "the API server did not review the token");

#[derive(Debug)]
pub struct MetricsAuth {
    tokens: Api<TokenReview>,
    rights: Api<SubjectAccessReview>,
    turns: Semaphore,
    fault: Mutex<Fault>,
}

impl MetricsAuth {
    /// `None` unless authentication is `wanted`.
    pub async fn new(wanted: bool) -> anyhow::Result<Option<Self>> {
        if !wanted {
            return Ok(None);
        }
        let client = kubernetes::client().await.context("--metrics-endpoint-auth needs Kubernetes")?;
        Ok(Some(Self {
            tokens: Api::all(client.clone()),
            rights: Api::all(client),
            turns: Semaphore::new(REVIEWS_AT_ONCE),
            fault: Mutex::new(Fault::new("token review", "--metrics-endpoint-auth")),
        }))
    }

    pub async fn check(&self, headers: &HeaderMap) -> Result<(), Denial> {
        let credentials = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.trim().split_once(' '));
        let (_, token) = credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).ok_or(UNKNOWN)?;
        let review = tokio::time::timeout(TIMEOUT, self.review(token.trim())).await;
        self.fault.lock().observe(review.unwrap_or(Err(Problem::Silent(TIMEOUT)))).ok_or(UNDECIDED)?
    }

    async fn review(&self, token: &str) -> Result<Result<(), Denial>, Problem> {
        let _turn = self.turns.acquire().await;
        let params = PostParams::default();
        let spec = TokenReviewSpec { token: Some(token.into()), audiences: None };
        let status = self.tokens.create(&params, &TokenReview { spec, ..TokenReview::default() }).await?.status;
        let Some(user) = status.filter(|status| status.authenticated == Some(true)).and_then(|status| status.user)
        else {
            return Ok(Err(UNKNOWN));
        };
        let spec = SubjectAccessReviewSpec {
            user: user.username,
            uid: user.uid,
            groups: user.groups,
            extra: user.extra,
            non_resource_attributes: Some(NonResourceAttributes {
                path: Some("/metrics".into()),
                verb: Some("get".into()),
            }),
            resource_attributes: None,
        };
        let review =
            self.rights.create(&params, &SubjectAccessReview { spec, ..SubjectAccessReview::default() }).await?;
        Ok(if review.status.is_some_and(|status| status.allowed) { Ok(()) } else { Err(FORBIDDEN) })
    }
}
