//! Pods that are missing, failing or unreadable, and too few of them.

use super::finding::{Finding, faulty};
use crate::observe::telemetry::{Pool, State};

/// usher also holds requests back for a better pod, but seldom for this long.
const LONG_WAIT_MS: u64 = 5000;

pub fn find(pool: &Pool) -> impl Iterator<Item = Finding> {
    [no_ready_pod(pool), discovery(pool), failing(pool), metrics(pool), models(pool), queue(pool)].into_iter().flatten()
}

fn no_ready_pod(pool: &Pool) -> Option<Finding> {
    let unserved: Vec<_> = pool.models.iter().filter(|model| model.ready_pods == 0).map(|model| &*model.name).collect();
    let problem = match pool.ready? {
        0 => "No pod is ready.".into(),
        _ if unserved.is_empty() => return None,
        _ => format!("No pod is ready for {}.", unserved.join(", ")),
    };
    Some(Finding::error("no_ready_pod", problem, "Start a model server, or mend the one that is out."))
}

fn discovery(pool: &Pool) -> Option<Finding> {
    let problem = format!("The list of pods is incomplete, empty or old: {}", pool.problem.as_ref()?);
    let fix = "Check the selector, the file or the names that give the pods, and usher's right to read them.";
    Some(Finding::warning("discovery", problem, fix))
}

fn failing(pool: &Pool) -> Option<Finding> {
    let out = pool.endpoints.iter().filter(|pod| matches!(pod.state, State::Failing | State::Ejected));
    let (names, reason) = faulty(out, |pod| pod.reason.as_deref())?;
    let (finding, state) = if pool.count(State::Failing) > 0 {
        (Finding::error as fn(&str, String, &str) -> Finding, "Requests fail on")
    } else {
        (Finding::warning as _, "usher has ejected")
    };
    let fix = "Read the model server's log. usher takes a pod back by itself once it serves again.";
    Some(finding("pods_failing", format!("{state} {names}: {reason}"), fix))
}

fn metrics(pool: &Pool) -> Option<Finding> {
    let (names, cause) = faulty(pool.serving(), |pod| pod.metrics_error.as_deref())?;
    let fix = "Turn the server's metrics on (SGLang: --enable-metrics, llama.cpp: --metrics), and check usher's \
               --model-server-metrics-* flags. Until then it cannot see that server's queue or KV cache.";
    Some(Finding::warning("metrics_unreadable", format!("The metrics of {names} cannot be read: {cause}"), fix))
}

fn models(pool: &Pool) -> Option<Finding> {
    let (names, cause) = faulty(pool.serving(), |pod| pod.models_error.as_deref())?;
    let fix = "Give usher the servers' API key with --model-server-api-key-file. Until then it cannot route by model.";
    Some(Finding::warning("models_unreadable", format!("The models of {names} cannot be listed: {cause}"), fix))
}

fn queue(pool: &Pool) -> Option<Finding> {
    let requests = pool.queue.requests;
    let wait_ms = pool.queue.longest_wait_ms;
    (wait_ms >= LONG_WAIT_MS && pool.ready > Some(0)).then(|| {
        let model =
            pool.models.iter().max_by_key(|model| model.queue.longest_wait_ms).filter(|_| pool.models.len() > 1);
        let model = model.map(|model| format!(" for {}", model.name)).unwrap_or_default();
        let problem =
            format!("The pool is full{model}: the queue holds {requests}, the oldest for {} s.", wait_ms / 1000);
        Finding::warning("queue_stands", problem, "Add pods. usher simulate --engine-from can say how many.")
    })
}
