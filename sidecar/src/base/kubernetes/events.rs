//! Kubernetes Events on the gateway's own pod, for `kubectl describe`.

use std::time::Duration;

use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use kube::{
    Api, Client,
    api::{ObjectMeta, PostParams},
};

use super::problem::within;
use crate::base::fault::Fault;

const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    Normal,
    Warning,
}

/// kube's `Recorder` folds events of one reason into a series that keeps only the first message, which here is the
/// news.
#[derive(Debug)]
pub struct Events {
    api: Api<Event>,
    pod: ObjectReference,
    fault: Fault,
}

impl Events {
    /// For the pod that `$POD_NAME` and `$POD_UID` name, in the client's own namespace. `None` outside a pod.
    pub fn on_own_pod(client: &Client) -> Option<Self> {
        let name = std::env::var("POD_NAME").ok().filter(|name| !name.is_empty())?;
        let namespace = client.default_namespace();
        let fault = Fault::new("publishing Kubernetes Events", format!("{namespace}/{name}"));
        let pod = ObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Pod".into()),
            namespace: Some(namespace.into()),
            name: Some(name),
            uid: std::env::var("POD_UID").ok(),
            ..ObjectReference::default()
        };
        Some(Self { api: Api::default_namespaced(client.clone()), pod, fault })
    }

    /// Tries once: the log has the same news. The caller limits the rate.
    pub async fn publish(&mut self, severity: Severity, reason: &str, message: String) {
        let now = Time(Timestamp::now());
        let event = Event {
            metadata: ObjectMeta { generate_name: Some("usher-".into()), ..ObjectMeta::default() },
            involved_object: self.pod.clone(),
            type_: Some(format!("{severity:?}")),
            reason: Some(reason.into()),
            message: Some(message),
            source: Some(EventSource { component: Some("usher".into()), host: None }),
            count: Some(1),
            first_timestamp: Some(now.clone()),
            last_timestamp: Some(now),
            ..Event::default()
        };
        let create = async {
            match self.api.create(&PostParams::default(), &event).await {
                // A Role without this right, such as the Go picker's, is no fault.
                Err(kube::Error::Api(status)) if status.code == 403 => Ok(()),
                created => created.map(drop),
            }
        };
        self.fault.observe(within(TIMEOUT, create).await);
    }
}
