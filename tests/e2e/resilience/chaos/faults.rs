//! What is done to the sidecars, the pods and the services that they depend on. The three suffer at the same time.

use std::{
    net::SocketAddr,
    ops::Range,
    time::{Duration, Instant},
};

use serde_json::json;
use tokio::{
    sync::{Mutex, watch},
    time::timeout,
};
use usher_harness::{
    Gateway,
    control_plane::{ControlPlane, Namespace},
    process::Signal,
    valkey::Valkey,
};

use super::pod::{Mood, Pod};

pub const APP: &str = "model";

/// When a fault begins and ends, in requests that are over, so that traffic flows meanwhile on a machine of any speed.
pub struct Cue {
    pub progress: watch::Receiver<u64>,
    pub requests: Range<u64>,
    /// A fault may hold up every client.
    pub longest: Duration,
}

impl Cue {
    async fn begin(&mut self) {
        self.progress.wait_for(|&count| count >= self.requests.start).await.unwrap();
    }

    async fn end(&mut self) {
        let _ = timeout(self.longest, self.progress.wait_for(|&count| count >= self.requests.end)).await;
    }
}

#[derive(Clone, Copy, Debug)]
pub enum SidecarFault {
    Kill,
    Restart,
    /// Of this gateway. The second is never killed, so that a leak would have the whole run to show in.
    Freeze(usize),
}

impl SidecarFault {
    pub const ALL: [Self; 4] = [Self::Kill, Self::Restart, Self::Freeze(0), Self::Freeze(1)];

    pub async fn inflict(self, gateways: &mut [Gateway], mut cue: Cue) {
        cue.begin().await;
        match self {
            Self::Kill => {
                gateways[0].sidecar.kill();
                cue.end().await;
                gateways[0].restart_sidecar().await;
            }
            Self::Restart => gateways[0].restart_sidecar().await,
            Self::Freeze(gateway) => {
                gateways[gateway].sidecar.signal(Signal::STOP);
                cue.end().await;
                gateways[gateway].sidecar.signal(Signal::CONT);
            }
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum ServiceFault {
    RestartApiServer,
    FreezeApiServer,
    RestartStore,
    FreezeStore,
}

impl ServiceFault {
    pub const ALL: [Self; 4] = [Self::RestartApiServer, Self::FreezeApiServer, Self::RestartStore, Self::FreezeStore];

    pub async fn inflict(self, plane: &Mutex<ControlPlane>, store: &mut Valkey, mut cue: Cue) {
        cue.begin().await;
        match self {
            Self::RestartApiServer => plane.lock().await.restart().await,
            Self::FreezeApiServer => {
                let plane = plane.lock().await;
                plane.freeze();
                cue.end().await;
                plane.thaw();
            }
            Self::RestartStore => {
                store.stop();
                cue.end().await;
                store.restart().await;
            }
            Self::FreezeStore => {
                store.freeze();
                cue.end().await;
                store.thaw();
            }
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum PodFault {
    Fail,
    Hang,
    /// It stays Ready while its port is closed, and then its container restarts.
    Crash,
    /// A new pod comes, and the old one is deleted.
    Replace,
}

impl PodFault {
    pub const ALL: [Self; 4] = [Self::Fail, Self::Hang, Self::Crash, Self::Replace];
}

pub struct Pool {
    pub pods: Vec<Pod>,
    /// Deleted, and within their grace period.
    pub leaving: Vec<Pod>,
    /// The pods that were made to fail their requests, and when.
    pub harms: Vec<(SocketAddr, Range<Instant>)>,
    namespace: Namespace,
    spare_addresses: Vec<SocketAddr>,
}

impl Pool {
    pub async fn start(namespace: Namespace, spare_addresses: Vec<SocketAddr>, size: usize) -> Self {
        let mut pool = Self { pods: Vec::new(), leaving: Vec::new(), harms: Vec::new(), namespace, spare_addresses };
        for _ in 0..size {
            pool.grow().await;
        }
        pool
    }

    async fn grow(&mut self) {
        let pod = Pod::start(self.spare_addresses.pop().unwrap()).await;
        self.namespace.ready_pod(&name(pod.address), APP, pod.address.ip()).await;
        self.pods.push(pod);
    }

    pub async fn suffer(&mut self, fault: PodFault, victim: usize, plane: &Mutex<ControlPlane>, mut cue: Cue) {
        cue.begin().await;
        let (start, address) = (Instant::now(), self.pods[victim].address);
        match fault {
            PodFault::Fail | PodFault::Hang => {
                let fails = matches!(fault, PodFault::Fail);
                self.pods[victim].mood.send_replace(if fails { Mood::Failing } else { Mood::Hung });
                cue.end().await;
                self.pods[victim].mood.send_replace(Mood::Well);
                self.harms.extend(fails.then(|| (address, start..Instant::now())));
            }
            PodFault::Crash => {
                self.pods[victim].crash().await;
                cue.end().await;
                self.pods[victim] = Pod::start(address).await;
                self.harms.push((address, start..Instant::now()));
                let restarts = self.harms.len();
                let container = json!({"name": "server", "image": "none", "imageID": "", "restartCount": restarts});
                let _api_server = plane.lock().await;
                self.namespace.patch_status(&name(address), json!({"containerStatuses": [container]})).await;
            }
            PodFault::Replace => {
                let _api_server = plane.lock().await;
                self.grow().await;
                self.namespace.delete_pod(&name(address)).await;
                self.leaving.push(self.pods.remove(victim));
            }
        }
    }
}

fn name(address: SocketAddr) -> String {
    format!("pod-{}", address.ip()).replace('.', "-")
}
