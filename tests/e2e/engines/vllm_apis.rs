//! The official `openai` and `anthropic` clients, through two gateways, to two real vLLMs.

use futures::future::join_all;
use usher_harness::{
    Gateway,
    valkey::Valkey,
    vllm::{BLOCK_TOKENS, Vllm},
};

use crate::clients::{hold_conversations, pick_of};

const APIS: [&str; 4] = ["chat", "tools", "messages", "responses"];

#[tokio::test]
#[ignore = "downloads vLLM, torch and a model: 3.5 GB on disk"]
async fn follow_ups_hit_their_cache_and_usher_counts_as_the_clients_do_on_each_api() {
    let (flags, variables) =
        (["--enable-auto-tool-choice", "--tool-call-parser=hermes"], [("VLLM_ENABLE_RESPONSES_API_STORE", "1")]);
    let (store, servers) = tokio::join!(Valkey::start(), join_all([(); 2].map(|()| Vllm::with(&flags, &variables))));
    let replica =
        Gateway::builder().endpoints(servers.iter().map(|server| server.address)).serve(["--trust-headers=tenant"]);
    let gateways = join_all([(); 2].map(|()| replica.clone().env("USHER_STATE_URL", store.url()).start())).await;

    let turns = hold_conversations(&APIS, &Vec::from_iter(&gateways));
    join_all(gateways.iter().map(Gateway::settled)).await;
    let picks = join_all(gateways.iter().map(Gateway::picks)).await.concat();
    for (before, turn) in turns.iter().zip(&turns[1..]).filter(|(_, turn)| turn.turn > 0) {
        assert!(turn.cached_tokens + 2 * BLOCK_TOKENS >= before.prompt_tokens, "{turn:?}: {}", pick_of(&picks, turn));
    }

    let ours = [
        ("input", "vllm:prompt_tokens_total"),
        ("cached", "vllm:prefix_cache_hits_total"),
        ("output", "vllm:generation_tokens_total"),
    ];
    for (kind, own) in ours {
        let labels = ["tenant=\"search\"", "reported", kind];
        let billed: f64 =
            join_all(gateways.iter().map(|it| it.metric_of("usher_tenant_tokens_total", &labels))).await.iter().sum();
        let counted: f64 = join_all(servers.iter().map(|server| server.metric(own))).await.iter().sum();
        println!("{kind}: {billed} tokens billed, and {counted} counted by vLLM");
        assert_eq!(billed, counted);
    }
    for api in APIS {
        let mut ratios = Vec::new();
        for turn in turns.iter().filter(|turn| turn.api == api) {
            let pick = pick_of(&picks, turn);
            let counts =
                ["input_tokens", "cached_tokens", "output_tokens"].map(|name| pick[name].as_u64().unwrap_or(0));
            assert_eq!(counts, [turn.prompt_tokens, turn.cached_tokens, turn.output_tokens].map(u64::from), "{pick}");
            assert_eq!(pick["state"], "served");
            ratios.push(pick["ttft_ms"].as_f64().unwrap() / turn.ttft_ms);
        }
        ratios.sort_by(f64::total_cmp);
        let median = ratios[ratios.len() / 2];
        println!("{api}: usher's time to first token is {median:.2} of the client's, at the median");
        assert!((0.8..=1.05).contains(&median), "{ratios:?}");
    }
}
