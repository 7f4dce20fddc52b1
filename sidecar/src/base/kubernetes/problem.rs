//! Why the API server's answer is missing, in words that suggest the fix.

use std::{error::Error as _, time::Duration};

use kube::core::Status;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Problem {
    #[error("the cluster does not have this kind of resource: install its CustomResourceDefinition")]
    NotInstalled,
    #[error("missing Kubernetes rights, which a Role must grant: {0}")]
    Forbidden(String),
    #[error("the API server does not accept the credentials: they may have expired, or belong to another cluster")]
    Unauthorized,
    /// The changes since the last known version have been compacted away, so only a new list will do.
    #[error("the API server no longer has the changes since the last list")]
    Expired,
    #[error("the API server answered {code}: {message}")]
    Refused { code: u16, message: String },
    #[error("the API server has been silent for {}s", .0.as_secs())]
    Silent(Duration),
    #[error("cannot reach the API server: {0}")]
    Unreachable(String),
}

impl From<Status> for Problem {
    fn from(Status { code, message, .. }: Status) -> Self {
        match code {
            401 => Self::Unauthorized,
            403 => Self::Forbidden(message),
            404 => Self::NotInstalled,
            410 => Self::Expired,
            _ => Self::Refused { code, message },
        }
    }
}

impl From<kube::Error> for Problem {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => (*status).into(),
            // The outer layers name only the libraries that the error passed through.
            _ => {
                let root = std::iter::successors(error.source(), |&cause| cause.source()).last();
                Self::Unreachable(root.map_or_else(|| error.to_string(), ToString::to_string))
            }
        }
    }
}

/// Gives up on a call to the API server after `limit`.
pub(super) async fn within<T>(limit: Duration, call: impl Future<Output = kube::Result<T>>) -> Result<T, Problem> {
    Ok(tokio::time::timeout(limit, call).await.map_err(|_| Problem::Silent(limit))??)
}
