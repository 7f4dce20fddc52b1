//! `usher serve`: puts the sidecar together.
//!
//! The front ends have a thread to themselves, so that no scrape, pod list or debug page delays a pick. Everything else
//! runs on the main thread.

mod args;
mod ceilings;
mod config;
mod envoy_ready;
mod pool;
mod rules;
mod supervise;

use std::{
    convert::Infallible,
    fs::{self, File},
    sync::Arc,
    time::Duration,
};

use anyhow::{anyhow, ensure};
use serde_json::json;
use tokio::{net::UnixListener, runtime, sync::watch, task::JoinSet};
use usher_picker::intake::Intake;

pub use self::args::{Args, Options};
use self::{config::Config, pool::Pool, rules::RuleSources};
use crate::{
    base::{
        kubernetes, listener,
        readiness::{Blocker, Readiness},
        signals::{Signals, Stop},
    },
    envoy::Dir,
    frontend::{
        extproc,
        wasm::{self, Frontend},
    },
    observe::{
        admin::{self, MetricsAuth},
        recording::Recording,
        telemetry::Telemetry,
    },
    scheduler::{Observer, Scheduler},
    sources::{
        discovery::{self, Listing},
        node_metrics, objectives,
        replicas::Replicas,
        scrape::{self, Observation, Scrapers},
    },
};

pub async fn run(args: Args) -> anyhow::Result<()> {
    if args.supervise && !supervise::is_supervised() {
        return supervise::run().await;
    }
    let mut signals = Signals::catch()?;
    let dir = args.dir.as_deref().map(Dir::open).transpose()?;
    let mut sidecar = Sidecar::start(dir, Some(&args.extproc), &args.source, &args.options).await?;
    sidecar.open();
    let stop = tokio::select! {
        stop = signals.next() => stop,
        error = sidecar.failure() => return Err(error),
    };
    if stop == Stop::Terminate {
        sidecar.leave();
        tokio::select! {
            _ = tokio::time::timeout(args.drain_timeout, sidecar.idle()) => {}
            _ = signals.next() => {}
        }
    }
    Ok(())
}

/// A running sidecar. Dropping it stops its tasks.
#[derive(Debug)]
pub struct Sidecar {
    pub scheduler: Arc<Scheduler>,
    pub telemetry: Arc<Telemetry>,
    /// The pool, as requests are being routed.
    pub listing: watch::Receiver<Listing>,
    readiness: Readiness,
    starting: Option<Blocker>,
    filter_has_called: watch::Receiver<bool>,
    tasks: JoinSet<Infallible>,
    _recording: Option<Recording>,
    _claim: Option<File>,
    _configs: watch::Sender<Arc<Config>>,
}

impl Sidecar {
    pub async fn start(
        dir: Option<Dir>,
        extproc: Option<&extproc::Args>,
        source: &discovery::Args,
        options: &Options,
    ) -> anyhow::Result<Self> {
        let config = options.config.as_deref().map(Config::load).transpose()?.unwrap_or_default();
        let (sources, scrape_args) = config.sources(source, &options.scrape)?;
        let identity: Vec<_> = sources.iter().map(discovery::Args::identity).collect();
        let replicas = Replicas::new(&options.replicas, &identity.join("+"))?;
        let claim = dir.as_ref().map(Dir::claim).transpose()?;
        let metrics_socket = listener::bind(options.metrics_listen, "--metrics-listen")?;
        let debug_socket = listener::bind(options.debug_listen, "--debug-listen")?;
        let metrics_auth = MetricsAuth::new(options.metrics_endpoint_auth).await?;
        let discovery = discovery::start(&sources).await?;

        let telemetry = Telemetry::new(&options.telemetry, source.pool_name());
        let recording = options.record_trace.as_deref().map(Recording::start).transpose()?;
        let mut observers: Vec<Arc<dyn Observer>> = vec![telemetry.clone()];
        observers.extend(recording.as_ref().map(Recording::observer));
        observers.extend(replicas.as_ref().map(Replicas::observer));
        let scheduler = Scheduler::new(options.routing.picker(), Intake::default(), observers);
        let objects =
            sources.iter().zip(discovery.clusters).filter_map(|(source, cluster)| objectives::start(source, cluster));
        let (configs, trusted) = (watch::Sender::new(Arc::new(config.clone())), options.routing.trust_headers.clone());
        let mut rules = RuleSources { trusted, config: configs.subscribe(), objects: objects.collect() };
        rules.apply(&scheduler);
        let scrapers = scrapers(&scheduler, &telemetry, &scrape_args, &config)?;

        let (mut tasks, frontends) = (JoinSet::new(), frontend_thread()?);
        let readiness = Readiness::default();
        let starting = Some(readiness.block("waiting for Envoy to start"));
        let (applied, listing) = watch::channel(Listing::default());
        let pool = Pool::resume(scheduler.clone(), scrapers.clone(), dir.clone(), &readiness);
        let (has_list, mut filter_has_called) = (pool.has_written(), watch::channel(false).1);
        let to_scheduler = scheduler.clone();
        tasks.spawn(async move {
            rules.load(&to_scheduler).await;
            tokio::select! {
                never = rules.follow(to_scheduler) => never,
                never = pool.follow(discovery.listing, applied) => never,
            }
        });
        tasks.spawn_on(scheduler.clone().keep_time(), &frontends);
        tasks.spawn(scheduler.clone().keep_settings());
        let to_scheduler = scheduler.clone();
        tasks.spawn(scrapers.clone().keep_model_list(move |body, keep_billing_line| {
            to_scheduler.edit_rules(|rules| rules.keeps_billing_line = keep_billing_line);
            to_scheduler.set_model_list(body);
        }));
        if let Some(replicas) = replicas {
            tasks.spawn(replicas.share(scheduler.clone(), listing.clone()));
        }
        if let Some(dir) = &dir {
            let (frontend, socket) = (Frontend::new(scheduler.clone()), wasm::bind(dir)?);
            let socket = frontends.spawn(async { UnixListener::from_std(socket) }).await??;
            tasks.spawn_on(wasm::serve(frontend.clone(), socket), &frontends);
            filter_has_called = frontend.has_called();
            tasks.spawn(envoy_ready::keep(dir.clone(), has_list, frontend.has_called(), readiness.clone()));
            tasks.spawn(frontend.watch_over(dir.clone()));
        }

        let usage = match config.usage_sources() {
            sources if sources.is_empty() => watch::channel(node_metrics::Values::default()).1,
            sources => node_metrics::start(sources, kubernetes::client().await?, listing.clone()),
        };
        tasks.spawn(ceilings::enforce(scheduler.clone(), listing.clone(), usage.clone()));

        let mut settings = json!(options);
        settings["source"] = json!(source);
        settings["file"] = json!(config);
        settings["envoyAdmin"] = json!(dir.and_then(|dir| fs::read_to_string(dir.admin).ok()));
        if let Some((args, port)) = extproc.and_then(|args| Some((args, args.grpc_port?))) {
            settings["extProc"] = json!(args);
            let _on_frontends = frontends.enter();
            tasks.spawn(extproc::open(args.clone(), port, scheduler.clone(), readiness.clone())?);
        }
        let state = Arc::new(admin::State {
            scheduler: scheduler.clone(),
            telemetry: telemetry.clone(),
            scrapers,
            listing: listing.clone(),
            readiness: readiness.clone(),
            usage,
            settings,
            metrics_auth,
        });
        tasks.spawn(admin::serve(state, metrics_socket, debug_socket, options.refresh_prometheus_metrics_interval));

        tracing::info!(
            version = env!("CARGO_PKG_VERSION"),
            source = sources.iter().map(ToString::to_string).collect::<Vec<_>>().join(", "),
            policy = %options.routing.policy,
            metrics = %options.metrics_listen,
            debug = %options.debug_listen,
            "sidecar started"
        );
        Ok(Self {
            scheduler,
            telemetry,
            listing,
            readiness,
            starting,
            filter_has_called,
            tasks,
            _recording: recording,
            _claim: claim,
            _configs: configs,
        })
    }

    /// The sidecar's tasks never end, so if one does the sidecar must: a restart mends what limping on would not.
    pub async fn failure(&mut self) -> anyhow::Error {
        match self.tasks.join_next().await {
            Some(Err(error)) => anyhow!(error).context("a task of the sidecar ended"),
            _ => std::future::pending().await,
        }
    }

    /// Waits for the filter of an Envoy that has just started.
    pub async fn expect_filter(&mut self) -> anyhow::Result<()> {
        let call = self.filter_has_called.wait_for(|&has_called| has_called);
        ensure!(tokio::time::timeout(envoy_ready::FILTER_CALLS_WITHIN, call).await.is_ok(), envoy_ready::NO_FILTER);
        Ok(())
    }

    /// Lets readiness pass once there is a list of endpoints.
    pub fn open(&mut self) {
        self.starting = None;
    }

    /// Fails readiness. Picks go on.
    pub fn leave(&self) {
        tracing::info!(open_requests = self.scheduler.open_requests(), "draining");
        self.readiness.drain();
    }

    /// Waits for half a second in which no request is seen open.
    async fn idle(&self) {
        let mut quiet_looks = 0;
        while quiet_looks < 50 {
            quiet_looks = if self.scheduler.open_requests() == 0 { quiet_looks + 1 } else { 0 };
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
}

fn scrapers(
    scheduler: &Arc<Scheduler>,
    telemetry: &Arc<Telemetry>,
    sources: &[scrape::Args],
    config: &Config,
) -> anyhow::Result<Arc<Scrapers>> {
    let (to_scheduler, telemetry) = (scheduler.clone(), telemetry.clone());
    let sink = move |observation| match observation {
        Observation::Input(input) => to_scheduler.tell(input),
        Observation::Failed => telemetry.scrape_failed(),
    };
    Scrapers::new(sources, &config.model_server_metrics, Arc::new(sink), scheduler.model_refreshes()).map(Arc::new)
}

fn frontend_thread() -> anyhow::Result<runtime::Handle> {
    // More threads for large bodies than there are cores would only take the processor from small ones.
    let readers = std::thread::available_parallelism().map_or(1, usize::from).min(4);
    let runtime = runtime::Builder::new_current_thread().enable_all().max_blocking_threads(readers).build()?;
    let handle = runtime.handle().clone();
    std::thread::Builder::new()
        .name("frontends".into())
        .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    Ok(handle)
}
