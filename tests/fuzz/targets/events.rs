//! Whatever comes from a publisher's port, the picker goes on, with a cost for each endpoint.

#![no_main]

use std::{net::SocketAddr, sync::Arc, time::Instant};

use usher_kv_events::{decode, zmtp};
use usher_picker::{
    Config, Endpoint, Event, Picker, Prompt, Request, RequestId,
    cache::{News, Session, Tagging},
};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (address, now) = (SocketAddr::from(([127, 0, 0, 1], 1)), Instant::now());
    let mut picker = Picker::new(Config::default());
    let mut tell = |input: Event| picker.handle(input, now).count();
    tell(Event::Endpoints(vec![Endpoint::new("pod", address)]));
    tell(Event::Cache { address, rank: 0, news: News::Following(Tagging::Header) });

    // The seeds name their stores so.
    let Session::Other(session) = Session::of("a") else { return };
    let request = Request {
        prompt: Arc::new(Prompt::chain(0, [(1, 512), (2, 512)])),
        session: Some(session),
        ..Request::default()
    };
    let id = RequestId { origin: 1, serial: 1 };
    tell(Event::Arrive { id, request: request.clone() });

    let mut rest = bytes;
    while let Ok(Some(message)) = zmtp::parse(rest) {
        rest = &rest[message.bytes..];
        if let Some(Ok(events)) = message.batch().map(|(number, payload)| decode(payload, number % 2 == 0)) {
            tell(Event::Cache { address, rank: 0, news: News::Events(events) });
        }
    }
    let explanation = picker.explain(&request, now);
    assert!(explanation.candidates[0].cost.is_finite());
});
