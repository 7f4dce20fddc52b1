//! Whatever comes from a publisher's port, the picker goes on, with a cost for each endpoint.

#![no_main]

use std::{net::SocketAddr, sync::Arc, time::Instant};

use usher_kv_events::{decode, zmtp};
use usher_picker::{
    Config, Endpoint, Event, Input, Picker, Prompt, Request, RequestDetails, RequestId,
    kv::{News, Session, Tagging},
};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (address, now) = (SocketAddr::from(([127, 0, 0, 1], 1)), Instant::now());
    let mut picker = Picker::new(Config::default(), 1);
    let mut tell = |input: Input| picker.process(input, now).count();
    tell(Event::Pool(vec![Endpoint { name: "pod".into(), address, incarnation: 0 }]).into());
    tell(Input::Cache { address, rank: 0, news: News::Following(Tagging::Header) });

    // The seeds name their stores so.
    let (Session::Other(session), mut details) = (Session::of("a"), RequestDetails::default()) else { return };
    details.session = Some(session);
    let request = Request { prompt: Arc::new(Prompt::chain(0, [(1, 512), (2, 512)])), ..Request::default() };
    let id = RequestId { origin: 1, serial: 1 };
    tell(Input::Arrive { id, request: request.clone(), details });

    let mut rest = bytes;
    while let Ok(Some(message)) = zmtp::parse(rest) {
        rest = &rest[message.bytes..];
        if let Some(Ok(events)) = message.batch().map(|(number, payload)| decode(payload, number % 2 == 0)) {
            tell(Input::Cache { address, rank: 0, news: News::Events(events) });
        }
    }
    let explanation = picker.explain(&request, now);
    assert!(explanation.candidates[0].cost.is_finite());
});
