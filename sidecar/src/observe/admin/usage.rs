//! `/debug/usage`: the usage report.

use clap::ValueEnum as _;
use http::StatusCode;
use jiff::{ToSpan as _, civil::Date};

use super::{
    State,
    call::{Answer, Call, Problem, json},
};
use crate::{
    base::offload,
    sources::accounting::{Dimension, today},
};

pub async fn report(state: &State, call: Call) -> Answer {
    let [since, until, by] = call.parameters(["since", "until", "by"])?;
    let date = |text: Option<&str>, usual: Date| {
        text.map_or(Ok(usual), str::parse)
            .map_err(|_| Problem::invalid("since and until take a date, such as 2030-01-31"))
    };
    let until = date(until, today())?;
    let since = date(since, until.saturating_sub(30.days()))?;
    let by: Result<_, _> =
        by.unwrap_or("tenant,model").split(',').map(|name| Dimension::from_str(name, false)).collect();
    let by = by.map_err(|_| Problem::invalid("by takes any of tenant, model, day and service, with commas"))?;
    let failure = |cause| Problem::new(StatusCode::INTERNAL_SERVER_ERROR, cause);
    let report = state.accounting.report(since, until, by).await.map_err(|error| failure(format!("{error:#}")))?;
    offload::always(move || json(&report)).await.ok_or_else(|| failure("the sidecar is stopping".into()))
}
