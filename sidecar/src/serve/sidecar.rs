//! Puts the sidecar together.
//!
//! The front ends have a thread to themselves, so that no scrape, pod list or debug page delays a pick. Everything else
//! runs on the main thread.

use std::{
    convert::Infallible,
    fs::{self, File},
    sync::Arc,
    time::Duration,
};

use anyhow::{anyhow, ensure};
use serde_json::json;
use tokio::{net::UnixListener, runtime, sync::watch, task::JoinSet};

use super::{
    args::Options,
    ceilings, checks,
    config_file::{ConfigFile, Loaded},
    departed, envoy_ready,
    pool::Pool,
    pools::{Flags, Pools},
    reload::{self, Outputs, Reloader},
    rules,
};
use crate::{
    base::{
        listener,
        readiness::{Blocker, Readiness},
    },
    envoy::{Dir, Setup, admission, filter_config},
    frontend::{
        extproc,
        wasm::{self, Frontend},
    },
    observe::{
        admin::{self, MetricsAuth},
        findings::Findings,
        recording::Recording,
        telemetry::Telemetry,
    },
    scheduler::{Observer, Scheduler},
    sources::{
        accounting::{Accounting, Book, Place},
        discovery::{self, Listing},
        replicas::Replicas,
        scrape::Scrapers,
    },
};

/// A running sidecar. Dropping it stops its tasks.
#[derive(Debug)]
pub struct Sidecar {
    pub scheduler: Arc<Scheduler>,
    pub telemetry: Arc<Telemetry>,
    /// The pool, as requests are being routed.
    pub listing: watch::Receiver<Listing>,
    accounting: Accounting,
    readiness: Readiness,
    starting: Option<Blocker>,
    filter_has_called: watch::Receiver<bool>,
    tasks: JoinSet<Infallible>,
    _recording: Option<Recording>,
    _claim: Option<File>,
}

impl Sidecar {
    /// If it cannot start with the config file, it does with the last good one.
    pub async fn start(
        dir: Option<Dir>,
        extproc: Option<&extproc::Args>,
        source: &discovery::Args,
        options: &Options,
        usage_place: Place,
    ) -> anyhow::Result<Self> {
        let last_good = Loaded::last_good(options, dir.as_ref());
        let attempt = async |stand_in: Option<Loaded>| {
            let file = ConfigFile::watch(options, dir.as_ref())?;
            let read =
                || options.config.as_ref().map_or(Ok(Loaded::default()), |path| Loaded::read(path, last_good.as_ref()));
            Self::start_with(
                (file, stand_in.map_or_else(read, Ok)?),
                dir.clone(),
                extproc,
                source,
                options,
                usage_place.clone(),
            )
            .await
        };
        let error = match attempt(None).await {
            Err(error) if last_good.is_some() => error,
            started => return started,
        };
        let cause = format!("{error:#}");
        let sidecar = attempt(last_good.clone()).await.map_err(|_| error)?;
        tracing::warn!(cause, "config not loaded: the last good one stays");
        sidecar.telemetry.config_was_read(Some(cause));
        Ok(sidecar)
    }

    async fn start_with(
        (mut file, loaded): (ConfigFile, Loaded),
        dir: Option<Dir>,
        extproc: Option<&extproc::Args>,
        source: &discovery::Args,
        options: &Options,
        usage_place: Place,
    ) -> anyhow::Result<Self> {
        let config = &loaded.config;
        let setup = dir.as_ref().and_then(Setup::read);
        let envoy_tls = setup.as_ref().map(Setup::model_server_trust);
        let headers_only = setup.as_ref().is_some_and(|setup| setup.headers_only);
        let serves_ext_proc = extproc.is_some_and(|args| args.grpc_port.is_some());
        options.pairs.check(headers_only, serves_ext_proc)?;
        let mut flags = Flags { source: source.clone(), scrape: options.scrape.clone(), envoy_tls };
        flags.source.roles.disaggregates = options.pairs.disaggregation.is_some();
        // The first source alone names the shared stream, so that the config file can gain pools.
        let replicas = Replicas::new(&options.replicas, &config.sources(source, &options.scrape)?.0[0].identity())?;
        let claim = dir.as_ref().map(Dir::claim).transpose()?;
        let metrics_socket = listener::bind(options.metrics_listen, "--metrics-listen")?;
        let debug_socket = listener::bind(options.debug_listen, "--debug-listen")?;
        let metrics_auth = MetricsAuth::new(options.metrics_endpoint_auth).await?;
        let pools = Pools::start(&flags, config).await?;
        let sources: Vec<_> = pools.sources.iter().map(ToString::to_string).collect();

        let telemetry = Telemetry::new(&options.telemetry, source.pool_name());
        let recording = options.record_trace.as_deref().map(Recording::start).transpose()?;
        let book = Book::new(replicas.is_some());
        let mut observers: Vec<Arc<dyn Observer>> = vec![telemetry.clone(), book.clone()];
        observers.extend(recording.as_ref().map(Recording::observer));
        let mut picker = options.routing.picker();
        picker.disaggregation = options.pairs.mode();
        picker.queue.max_bytes = picker.queue.max_bytes.min(setup.as_ref().map_or(u64::MAX, Setup::queue_bytes));
        let scheduler = Scheduler::new(picker, replicas.is_some(), observers)?;
        scheduler.overflows.set_services(config.open_overflows()?);
        scheduler.edit_rules(|rules| {
            rules.retries_failures = setup.is_some_and(|setup| setup.retry_failed);
            rules.intake.rules.classifier.needs_key = dir.as_ref().is_some_and(filter_config::needs_key);
        });
        let counter = telemetry.clone();
        let (accesses, metrics) = (pools.accesses.clone(), &config.model_server_metrics);
        let scrapers = Arc::new(Scrapers::new(accesses, metrics, scheduler.clone(), move || counter.scrape_failed())?);

        let mut tasks = JoinSet::new();
        let frontends = frontend_thread()?;
        options.pairs.start(&scheduler, &mut tasks);
        let readiness = Readiness::default();
        let starting = Some(readiness.block("waiting for Envoy to start"));
        let (applied, listing) = watch::channel(Listing::default());
        let out = Outputs { config: watch::Sender::new(json!(config)), ..Outputs::default() };
        let found = out.listing.subscribe();
        let usage = out.usage.subscribe();
        let shown_config = out.config.subscribe();
        pools.discovery.announce(found.clone());
        let node_usage = reload::usage(config, &listing).await?;
        file.keep(&loaded);
        let mut reloader = Reloader {
            usage: node_usage,
            file,
            loaded,
            flags,
            trusted: options.routing.trust_headers.clone(),
            pools,
            outgoing: None,
            scheduler: scheduler.clone(),
            scrapers: scrapers.clone(),
            telemetry: telemetry.clone(),
            applied: listing.clone(),
            out,
        };
        reloader.apply_rules();
        let accounting = Accounting::start(book, usage_place, scheduler.clone(), replicas.as_ref(), &mut tasks).await;
        tasks.spawn(reloader.run());
        if let Some(dir) = &dir {
            tasks.spawn(departed::keep(scheduler.clone(), dir));
        }
        let pool = Pool::resume(scheduler.clone(), scrapers.clone(), dir.clone(), &readiness);
        let has_list = pool.has_written();
        let mut filter_has_called = watch::channel(false).1;
        tasks.spawn(pool.follow(found, applied));
        tasks.spawn_on(scheduler.clone().keep_time(), &frontends);
        tasks.spawn(scheduler.clone().keep_settings());
        tasks.spawn(rules::keep_server_keys(scheduler.clone(), scrapers.clone()));
        let to_scheduler = scheduler.clone();
        tasks.spawn(scrapers.clone().keep_model_list(move |lists, keep_billing_line| {
            to_scheduler.edit_rules(|rules| rules.intake.keeps_billing_line = keep_billing_line);
            to_scheduler.set_model_lists(lists);
        }));
        if let Some(replicas) = replicas {
            telemetry.follow_sharing(replicas.sharing());
            tasks.spawn(replicas.share(scheduler.clone(), listing.clone()));
        }
        let admission = watch::Sender::default();
        let mut checks = vec![checks::admission(readiness.clone(), admission.subscribe())];
        if let Some(dir) = &dir {
            let frontend = Frontend::new(scheduler.clone());
            let socket = wasm::bind(dir)?;
            let socket = frontends.spawn(async { UnixListener::from_std(socket) }).await??;
            tasks.spawn_on(wasm::serve(frontend.clone(), socket), &frontends);
            filter_has_called = frontend.has_called();
            tasks.spawn(envoy_ready::keep(dir.clone(), has_list, frontend.has_called(), readiness.clone()));
            tasks.spawn(filter_config::keep_settings(dir.clone(), scheduler.settings()));
            tasks.spawn(admission::watch(dir.clone(), admission));
            checks.extend((!serves_ext_proc).then(|| checks::filter(frontend.clone())));
            tasks.spawn(frontend.watch_over(dir.clone()));
        }

        tasks.spawn(ceilings::enforce(scheduler.clone(), listing.clone(), usage.clone()));

        let mut settings = json!(options);
        settings["source"] = json!(source);
        settings["envoyAdmin"] = json!(dir.and_then(|dir| fs::read_to_string(dir.admin).ok()));
        if let Some((args, port)) = extproc.and_then(|args| Some((args, args.grpc_port?))) {
            settings["extProc"] = json!(args);
            let _on_frontends = frontends.enter();
            tasks.spawn(extproc::open(args.clone(), port, scheduler.clone(), readiness.clone())?);
        }
        let state = Arc::new(admin::State {
            scheduler: scheduler.clone(),
            telemetry: telemetry.clone(),
            findings: Findings::new(checks),
            policy: options.routing.policy,
            scrapers,
            listing: listing.clone(),
            readiness: readiness.clone(),
            usage,
            settings,
            config: shown_config,
            metrics_auth,
            accounting: accounting.clone(),
        });
        tasks.spawn(admin::serve(state, metrics_socket, debug_socket, options.refresh_prometheus_metrics_interval));

        tracing::info!(
            version = env!("CARGO_PKG_VERSION"),
            source = sources.join(", "),
            policy = %options.routing.policy,
            metrics = %options.metrics_listen,
            debug = %options.debug_listen,
            "sidecar started"
        );
        Ok(Self {
            scheduler,
            telemetry,
            listing,
            accounting,
            readiness,
            starting,
            filter_has_called,
            tasks,
            _recording: recording,
            _claim: claim,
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

    /// Call this last.
    pub async fn close(&self) {
        self.accounting.close().await;
    }

    /// Waits for half a second in which no request is seen open.
    pub(super) async fn idle(&self) {
        let mut quiet_looks = 0;
        while quiet_looks < 50 {
            quiet_looks = if self.scheduler.open_requests() == 0 { quiet_looks + 1 } else { 0 };
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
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
