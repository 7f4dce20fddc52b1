//! The flags that pair prefillers with decoders.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc};

use anyhow::ensure;
use serde::Serialize;
use tokio::task::JoinSet;
use usher_picker::{Disaggregation, RemotePrefill};
use usher_scheduler::{Connector, Pairing, Protocol};

use crate::{scheduler::Scheduler, sources::mooncake};

#[derive(Clone, Debug, clap::Args, Serialize)]
#[serde(rename_all = "camelCase")]
#[group(skip)]
#[command(next_help_heading = "Disaggregation")]
pub struct Args {
    /// Compute prompts on prefill pods, and responses on decode pods
    #[arg(long, value_name = "PROTOCOL")]
    pub disaggregation: Option<Protocol>,
    /// When a request gets a prefill pod: auto, if that is quicker; always; or never
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    remote_prefill: RemotePrefill,
    /// How vLLM's pods exchange their caches
    #[arg(long, value_name = "NAME", default_value = "nixl")]
    kv_connector: Connector,
    /// The port on which SGLang's or Mooncake's prefill pods meet their decoders
    #[arg(long, value_name = "PORT", default_value_t = 8998, value_parser = clap::value_parser!(u16).range(1..))]
    bootstrap_port: u16,
}

impl Args {
    pub fn check(&self, headers_only: bool, has_extproc: bool) -> anyhow::Result<()> {
        ensure!(
            !headers_only || self.disaggregation.is_none(),
            "--disaggregation needs the bodies of requests, which --headers-only hides"
        );
        ensure!(
            !has_extproc || matches!(self.disaggregation, None | Some(Protocol::LlmD)),
            "with --grpc-port nothing can call a prefill pod: use --disaggregation llm-d and its routing sidecar"
        );
        ensure!(
            self.disaggregation != Some(Protocol::Sglang) || self.remote_prefill != RemotePrefill::Never,
            "--remote-prefill never does not work with SGLang, whose decode pods cannot prefill"
        );
        Ok(())
    }

    pub fn mode(&self) -> Option<Disaggregation> {
        Some(Disaggregation { handover: self.disaggregation?.handover(), remote_prefill: self.remote_prefill })
    }

    pub fn start(&self, scheduler: &Arc<Scheduler>, tasks: &mut JoinSet<Infallible>) {
        let &Self { disaggregation: Some(protocol), kv_connector: connector, bootstrap_port, .. } = self else {
            return;
        };
        let pairing = Pairing { protocol, connector, bootstrap_port, engine_ids: BTreeMap::new() };
        scheduler.edit_rules(|rules| {
            rules.pairing = Some(pairing.into());
            rules.intake.rules.always_splits = protocol == Protocol::Sglang;
        });
        if (protocol, connector) == (Protocol::Vllm, Connector::Mooncake) {
            tasks.spawn(mooncake::follow_engine_ids(scheduler.clone(), bootstrap_port));
        }
    }
}
