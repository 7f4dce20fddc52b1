//! A program that was written against release 0.1. It builds every struct field by field and matches every enum in full,
//! so it stops compiling if one of them gains a member. What is new needs a new type.

use std::time::{Duration, Instant};

use usher_picker::*;

use crate::rig::{address, endpoint};

fn kind(event: &Event) -> &'static str {
    match event {
        Event::Pool(_) | Event::Avoid(_) => "pool",
        Event::Scraped {
            address: _,
            metrics: Metrics { waiting: _, running: _, kv_usage: _, kv_tokens: _, models: _, adapters: _ },
        }
        | Event::Refusing { address: _, refusing: _ }
        | Event::Models { address: _, models: _ } => "endpoint",
        Event::Arrive { id: _, request: _ }
        | Event::Adopt { id: _, address: _, load: Adopted { prompt: _, body_bytes: _, remote: _ } }
        | Event::Served { id: _, address: _ }
        | Event::FirstByte { id: _, after: _ } => "request",
        Event::End { id: _, outcome: Outcome { ending, duration: _, chunks: _, usage: _ } } => match ending {
            Ending::Served => "success",
            Ending::Rejected | Ending::ModelNotFound | Ending::Failed | Ending::Unreachable | Ending::Abandoned => {
                "failure"
            }
        },
        Event::Tick => "time",
    }
}

#[test]
fn a_program_for_the_first_release_still_routes() {
    let second = Duration::from_secs(1);
    let queue = QueueLimits { max_requests: 1, max_bytes: 1, max_wait: second, empty_pool_wait: second };
    let config = Config { policy: Policy::Usher, metrics_staleness: second, late_binding: second, queue };
    let request = Request {
        prompt: Prompt::default().into(),
        body_bytes: 0,
        model: None,
        streamed: false,
        max_output_tokens: None,
        priority: 0,
        tenant: 0,
        subset: None,
    };
    let events = [Event::Pool(vec![endpoint(0)]), Event::Arrive { id: RequestId { origin: 1, serial: 1 }, request }];
    assert_eq!(events.each_ref().map(kind), ["pool", "request"]);

    let (mut picker, now, mut routed) = (Picker::new(config, 1), Instant::now(), Vec::new());
    for effect in events.into_iter().flat_map(|event| picker.handle(event, now).collect::<Vec<_>>()) {
        match effect {
            Effect::Route { id: _, pick: Pick { candidates, waited: _, prompt_tokens: _ } } => routed = candidates,
            Effect::Refuse { id: _, refusal: Refusal { reason: _, retry_after: _ } }
            | Effect::Ejected { name: _, address: _, reason: _ }
            | Effect::Restored { name: _, address: _, after: _ }
            | Effect::RefreshModels
            | Effect::ModelMapChanged => {}
        }
    }
    let Candidate { name, address: chosen, cached_tokens: _, cost: _, terms } = routed.remove(0);
    assert_eq!((chosen, terms[0]), (address(0), ("queue", 0.0)));
    let expected = EndpointView {
        name,
        address: chosen,
        ejected: None,
        in_flight: 1,
        metrics: None,
        metrics_age: None,
        models: None,
        cache_hit_ratio: None,
        indexed_tokens: 0,
        prefill_tokens_per_second: None,
    };
    assert_eq!((picker.endpoints(now), picker.model_map()), (vec![expected], vec![]));
}
