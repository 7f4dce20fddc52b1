//! Plays a recording to a picker with one server.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    time::{Duration, Instant},
};

use serde_json::Value;
use usher_api::{
    Head, SESSION_HEADER,
    request::{Occasion, Writer},
};
use usher_kv_events::decode;
use usher_picker::{
    Config, Effect, Ending, Endpoint, Event, Picker, RequestId,
    cache::{CacheEvent, News, Session, Tag, Tagging},
    intake::{Inspected, Intake},
};

/// Whose session ids the events repeat.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Naming {
    Client,
    /// As if the clients had sent none.
    Tag,
}

/// For each request, the cached tokens that were predicted, and those in its reply.
pub fn replay(recording: &str, naming: Naming) -> BTreeMap<String, (u32, Option<u32>)> {
    let (address, mut picker, mut now) =
        (SocketAddr::from(([127, 0, 0, 1], 1)), Picker::new(Config::default()), Instant::now());
    let mut tell = |input: Event| {
        now += Duration::from_millis(20);
        picker.handle(input, now).collect::<Vec<_>>()
    };
    let lines: Vec<Value> = recording.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let ranks = lines.iter().filter_map(|line| line["rank"].as_u64()).max().unwrap() as u16 + 1;
    tell(Event::Endpoints(vec![Endpoint::new("pod", address)]));
    tell(Event::Scraped { address, pages: vec![Default::default(); ranks.into()] });
    (0..ranks).for_each(|rank| drop(tell(Event::Cache { address, rank, news: News::Following(Tagging::Header) })));

    let (mut outcomes, mut tags, mut ids) = (BTreeMap::new(), Vec::new(), BTreeMap::new());
    for (line, next) in lines.iter().zip(lines.iter().cycle().skip(1)) {
        if let Some(name) = line["request"].as_str() {
            // A clear is published only with the next step, too late for the request that causes that step. This asks
            // what the picker would have known a moment later.
            let clears: Vec<_> = events(next).into_iter().filter(is_clear).collect();
            tell(Event::Cache { address, rank: 0, news: News::Events(clears) });
            let headers = line["headers"].as_object().unwrap().iter();
            let headers = headers.filter(|(name, _)| naming == Naming::Client || *name != SESSION_HEADER);
            let headers: Vec<_> = headers.map(|(name, value)| (name.clone(), value.as_str().unwrap().into())).collect();
            let (path, body) = (line["path"].as_str().unwrap(), line["body"].to_string());
            let head = Head { method: "POST".into(), path: path.into(), headers, ..Head::default() };
            let Inspected { request, .. } = Intake::default()
                .inspect(&head, (body.as_bytes(), &Default::default()), Occasion::default(), |_| {
                    Ok(Writer::NotOnRecord)
                })
                .unwrap();
            tags.extend(Tag::of(&request.prompt).filter(|_| naming == Naming::Tag).map(|tag| (Session::of(name), tag)));
            let id = RequestId { origin: 1, serial: ids.len() as u64 };
            ids.insert(name, id);
            let Some(Effect::Route { pick, .. }) = tell(Event::Arrive { id, request }).pop() else {
                panic!("{name} was not routed");
            };
            outcomes.insert(name.to_owned(), (pick.candidates[0].cached_tokens, None));
        } else if let Some(name) = line["reply"].as_str() {
            outcomes.get_mut(name).unwrap().1 = line["cached_tokens"].as_u64().map(|tokens| tokens as u32);
            let ending = if line["status"] == 200 { Ending::Served } else { Ending::Rejected };
            // With no counts, so that only the events can teach.
            tell(Event::End { id: ids[name], outcome: ending.into() });
        } else {
            let mut events = events(line);
            events.iter_mut().for_each(|event| rename(event, &tags));
            for news in News::of_batch(events) {
                tell(Event::Cache { address, rank: line["rank"].as_u64().unwrap() as u16, news });
            }
        }
    }
    outcomes
}

pub fn events(line: &Value) -> Vec<CacheEvent> {
    line["batch"].as_str().map_or(Vec::new(), |batch| decode(&from_hex(batch), false).unwrap())
}

fn is_clear(event: &CacheEvent) -> bool {
    matches!(event, CacheEvent::Cleared { .. })
}

fn rename(event: &mut CacheEvent, tags: &[(Session, Tag)]) {
    if let CacheEvent::Stored(store) = event
        && let Some((_, tag)) = tags.iter().find(|(name, _)| store.session.as_ref() == Some(name))
    {
        store.session = Some(Session::Tag(tag.clone()));
    }
}

fn from_hex(text: &str) -> Vec<u8> {
    (0..text.len()).step_by(2).map(|at| u8::from_str_radix(&text[at..at + 2], 16).unwrap()).collect()
}
