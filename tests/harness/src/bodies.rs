//! Chat bodies like real ones, for benchmarks: prose, code and other scripts, with all the escapes that they bring.

use bytes::Bytes;
use fastrand::Rng;

const WORDS: &str = "the of a to and in that is for it with as request model server cache should returns because which \
                     function value error when token would configuration between without example following latency";
const ASIDES: [&str; 8] = [
    "\n\n```rust\nfn main() {\n\tlet path = \"C:\\\\temp\";\n\tprintln!(\"{path}\");\n}\n```\n",
    "\n- \"quoted\" item\n- another item\n",
    " {\"status\": \"ok\", \"count\": 3} ",
    " Übergrößen, déjà vu — naïve café. ",
    " 请解释一下这个函数的作用。 ",
    " Пожалуйста, проверь это. ",
    " 🙂👍 ",
    "\n\n## Next steps\n\n",
];
const HISTORIES: usize = 16;

/// Makes bodies of about one size. Every second one continues the conversation that began a few bodies before.
pub struct Chats {
    histories: Vec<String>,
    follow_up: String,
    head: String,
    made: u64,
    salt: u64,
}

impl Chats {
    pub fn new(bytes: usize, stream: bool) -> Self {
        let mut rng = Rng::with_seed(bytes as u64);
        let follow_up = turns(&mut rng, bytes / 10, false);
        // Some client libraries write text as ASCII escapes, and some as UTF-8.
        let histories = (0..HISTORIES).map(|n| turns(&mut rng, bytes - bytes / 20 - 150, n % 2 == 0)).collect();
        let head =
            format!(r#"{{"model":"mock","stream":{stream},"max_tokens":300,"messages":[{{"role":"system","content":"#);
        Self { histories, follow_up, head, made: 0, salt: fastrand::u64(..) }
    }

    pub fn make(&mut self) -> Bytes {
        self.made += 1;
        let continues = self.made.is_multiple_of(2);
        let chat = if continues { (self.made / 2).saturating_sub(20) } else { self.made / 2 };
        let id = Rng::with_seed(chat ^ self.salt).u64(..);
        let system = format!(r#""{id:016x} is this session. Be helpful."}}"#);
        let follow_up = if continues { &self.follow_up } else { "" };
        [&self.head, &system, &self.histories[chat as usize % HISTORIES], follow_up, "]}"].concat().into()
    }
}

/// Messages of this size in all, each after a comma.
fn turns(rng: &mut Rng, bytes: usize, ascii: bool) -> String {
    let words: Vec<_> = WORDS.split(' ').collect();
    let mut json = String::new();
    for role in ["user", "assistant"].iter().cycle() {
        let room = bytes.saturating_sub(json.len() + 35);
        if room < 20 {
            break;
        }
        let (mut text, length) = (String::new(), rng.usize(200..4000).min(room * 4 / 5));
        while text.len() < length {
            match rng.usize(..25) {
                0 => text.push_str(rng.choice(ASIDES).unwrap()),
                1 => text.push_str(".\n"),
                _ => text.extend([rng.choice(&words).unwrap(), " "]),
            }
        }
        let mut text = serde_json::to_string(&text).unwrap();
        if ascii {
            let escaped = |unit: u16| if unit < 128 { char::from(unit as u8).into() } else { format!("\\u{unit:04x}") };
            text = text.encode_utf16().map(escaped).collect();
        }
        json.push_str(&format!(r#",{{"role":"{role}","content":{text}}}"#));
    }
    json
}
