//! The demo's users: conversations that grow, over a few shared system prompts.

use std::{net::SocketAddr, time::Duration};

use serde_json::{Value, json};

use crate::base::client::Client;

const SYSTEM_PROMPTS: u64 = 6;
const WORDS: [&str; 16] = [
    "the", "pod", "cache", "keeps", "every", "token", "that", "a", "long", "prompt", "needs", "while", "new", "work",
    "waits", "briefly",
];

/// Where the chats go.
#[derive(Clone, Debug)]
pub struct Gate {
    pub url: String,
    client: Client,
}

impl Gate {
    pub fn new(address: SocketAddr) -> Self {
        Self {
            url: format!("http://{address}/v1/chat/completions"),
            client: Client::plain().with_deadline(Duration::from_secs(60)),
        }
    }
}

#[derive(Debug)]
pub struct Chat {
    messages: Vec<Value>,
}

impl Chat {
    /// Chats with the same `application` have the same system prompt.
    pub fn new(application: u64) -> Self {
        Self { messages: vec![json!({"role": "system", "content": prose(application, 2000)})] }
    }

    pub async fn next_turn(&mut self, gate: &Gate) -> anyhow::Result<()> {
        self.messages.push(json!({"role": "user", "content": prose(fastrand::u64(..), fastrand::usize(50..900))}));
        let tokens = fastrand::usize(30..120);
        let options = json!({"include_usage": true});
        let body = json!({"model": "sim", "messages": self.messages, "max_tokens": tokens, "stream": true, "stream_options": options});
        gate.client.post(&gate.url, body.to_string()).await?;
        self.messages.push(json!({"role": "assistant", "content": prose(fastrand::u64(..), tokens)}));
        Ok(())
    }
}

/// Has one conversation after another, for ever.
pub async fn user(gate: Gate) {
    loop {
        let mut chat = Chat::new(fastrand::u64(..SYSTEM_PROMPTS));
        for _ in 0..fastrand::u32(2..12) {
            tokio::time::sleep(Duration::from_millis(fastrand::u64(100..1500))).await;
            if let Err(error) = chat.next_turn(&gate).await {
                tracing::trace!(%error, "a request of the demo failed");
            }
        }
    }
}

fn prose(seed: u64, words: usize) -> String {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..words).filter_map(|_| rng.choice(WORDS)).collect::<Vec<_>>().join(" ")
}
