//! What the scheduler learns from outside: the endpoints, their metrics, the routing rules and other replicas.

pub mod accounting;
pub mod discovery;
pub mod mooncake;
pub mod node_metrics;
pub mod objectives;
pub mod replicas;
pub mod scrape;
