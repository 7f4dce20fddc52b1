//! Gives a request the name of another model.

use std::{ops::Range, sync::Arc};

use usher_wire::{Edit, Route, Steps};

/// Where the model's name stands in a body, so that it can be replaced.
#[derive(Clone, Debug)]
pub(super) enum ModelField {
    Json(Range<usize>),
    Form(Range<usize>),
    /// In JSON that came compressed in so many bytes. With another name it goes on uncompressed.
    Inflated {
        json: Arc<str>,
        span: Range<usize>,
        body_bytes: usize,
    },
}

impl ModelField {
    pub fn rename(&self, model: &str, route: &mut Route, steps: &mut Steps) {
        let quoted = || serde_json::Value::from(model).to_string();
        let (span, text) = match self {
            Self::Json(span) => (span.clone(), quoted()),
            Self::Form(span) => (span.clone(), model.into()),
            Self::Inflated { json, span, body_bytes } => {
                steps.remove_header("content-encoding");
                (0..*body_bytes, [&json[..span.start], &quoted(), &json[span.end..]].concat())
            }
        };
        route.edit = Some(Edit { start: span.start, end: span.end, text });
    }
}
