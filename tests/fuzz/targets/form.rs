//! The model that is found in the start of a multipart form is the one that is found in the whole of it.

#![no_main]

use usher_api::request::multipart;

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    let span = multipart::model_span(body);
    if let Some(span) = &span {
        assert!(multipart::is_form(body) && body.get(span.clone()).is_some());
    }
    if let Some(early) = multipart::model_span(&body[..body.len() / 2]) {
        assert_eq!(Some(early), span);
    }
});
