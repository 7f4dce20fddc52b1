//! Discovery, through real Envoy and against a real kube-apiserver with etcd.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod lists;
mod logs;
mod models;
mod observed;
mod outages;
mod pods;
mod pools;
mod proxies;
mod site;
