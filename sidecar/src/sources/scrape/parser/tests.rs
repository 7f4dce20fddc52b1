use super::*;

/// The gauges alone.
fn parse(page: &str) -> Metrics {
    let Metrics { waiting, running, kv_usage, kv_tokens, models, adapters, .. } =
        Parser::default().parse(page.as_bytes()).unwrap();
    Metrics { waiting, running, kv_usage, kv_tokens, models, adapters, ..Metrics::default() }
}

fn load(metrics: &Metrics) -> (Option<u32>, Option<u32>, Option<f64>, Option<u64>) {
    (metrics.waiting, metrics.running, metrics.kv_usage, metrics.kv_tokens)
}

fn two_engines_with_lora() -> Metrics {
    Metrics {
        waiting: Some(3),
        running: Some(4),
        kv_usage: Some((0.03522504892367906 + 0.0332681017612525) / 2.0),
        kv_tokens: Some(2 * 512 * 16),
        models: vec!["smol".into()],
        adapters: Some(Adapters { slots: 2, active: ["a", "b", "c"].map(Arc::from).into() }),
        ..Metrics::default()
    }
}

#[test]
fn two_vllm_engines_add_up() {
    assert_eq!(parse(include_str!("fixtures/vllm.txt")), two_engines_with_lora());
}

#[test]
fn vitals_show_engines_sleep_and_counters() {
    let vitals = |page: &str| Parser::default().parse(page.as_bytes()).unwrap();
    let page = include_str!("fixtures/vllm.txt");
    let Metrics { engines, asleep, started, generated_tokens, prefilled, .. } = vitals(page);
    assert_eq!((engines, asleep, started, generated_tokens), (2, false, Some(1.79817105384e9), Some(840.0)));
    assert_eq!(prefilled.map(|(tokens, time)| (tokens, time.as_millis())), Some((420.0, 166)));
    assert!(vitals(&page.replacen("sleep_state=\"awake\"} 1.0", "sleep_state=\"awake\"} 0.0", 1)).asleep);
    assert!(!vitals(include_str!("fixtures/llamacpp.txt")).asleep);
}

#[test]
fn lmdeploy_an_old_triton_and_a_hybrid_model_are_read() {
    let lmdeploy =
        "lmdeploy:num_requests_waiting 1\nlmdeploy:num_requests_running 4\nlmdeploy:gpu_cache_usage_perc 0.5";
    assert_eq!(load(&parse(lmdeploy)), (Some(1), Some(4), Some(0.5), None));
    let blocks =
        |(kind, count)| format!("nv_trt_llm_kv_cache_block_metrics{{kv_cache_block_type=\"{kind}\"}} {count}\n");
    let triton = [("tokens_per", 64), ("used", 250), ("max", 1000)].map(blocks).concat();
    assert_eq!(load(&parse(&triton)), (None, None, Some(0.25), Some(64_000)));
    let info = |engine| {
        let sizes = r#"block_size="528",num_gpu_blocks="2000",kv_cache_size_tokens="130000""#;
        format!("vllm:cache_config_info{{engine=\"{engine}\",{sizes}}} 1\n")
    };
    assert_eq!(parse(&[0, 1].map(info).concat()).kv_tokens, Some(260_000));
}

#[test]
fn only_the_ranks_of_vllm_and_sglang_are_told_apart() {
    let running = |name: &str, label: &str, ranks: [u32; 2]| {
        let page = ranks.map(|rank| format!("{name}{{{label}=\"{rank}\"}} {rank}\n")).concat();
        let pages = Parser::default().parse_ranks(page.as_bytes()).unwrap();
        pages.into_iter().map(|metrics| metrics.running.unwrap()).collect::<Vec<_>>()
    };
    assert_eq!(running("vllm:num_requests_running", "engine", [5, 4]), [4, 5]);
    assert_eq!(running("sglang:num_running_reqs", "dp_rank", [0, 1]), [0, 1]);
    assert_eq!(running("sglang:num_running_reqs", "dp_rank", [1, 3]), [4]);
    assert_eq!(running("other:num_requests_running", "engine", [1, 2]), [3]);
    assert_eq!(running("lmdeploy:num_requests_running", "engine", [0, 1]), [1]);
}

#[test]
fn llama_cpp_has_no_kv_usage() {
    assert_eq!(load(&parse(include_str!("fixtures/llamacpp.txt"))), (Some(3), Some(2), None, None));
}

#[test]
fn every_engine_and_spelling_gives_the_same_values() {
    let pages = [
        r#"vllm:num_requests_waiting 3
           vllm:num_requests_running 4
           vllm:gpu_cache_usage_perc 0.5
           vllm:cache_config_info{block_size="16",num_gpu_blocks="100"} 1"#,
        r#"vllm:num_requests_waiting 3
           vllm_num_requests_waiting 3
           vllm:num_requests_running{a="1",b="2"} 4
           vllm:num_requests_running{b="2",a="1"} 4
           vllm:gpu_cache_usage_perc 0.9
           vllm:kv_cache_usage_perc 0.5
           vllm:cache_config_info{block_size="16",num_gpu_blocks="100"} 1"#,
        r#"sglang:num_queue_reqs{priority="",tp_rank="0"} 3
           sglang:num_queue_reqs{priority="",tp_rank="1"} 3
           sglang:num_queue_reqs{priority="1",tp_rank="0"} 2
           sglang:num_queue_reqs{priority="2",tp_rank="0"} 1
           sglang:num_running_reqs{dp_rank="0",tp_rank="0",pp_rank="0"} 1
           sglang:num_running_reqs{dp_rank="0",tp_rank="0",pp_rank="1"} 1
           sglang:num_running_reqs{dp_rank="1",tp_rank="1",pp_rank="0"} 3
           sglang:token_usage{dp_rank="0"} 0.25
           sglang:token_usage{dp_rank="1"} 0.75
           sglang:max_total_num_tokens{dp_rank="0"} 800
           sglang:max_total_num_tokens{dp_rank="1"} 800"#,
        r#"sglang_num_queue_reqs 3
           sglang_num_running_reqs 4
           sglang_token_usage 0.5
           sglang_page_size 16
           sglang_num_pages 100"#,
        r#"sglang:num_queue_reqs 3
           sglang:num_running_reqs 4
           sglang:token_usage 0.5
           sglang:cache_config_info{page_size="16",num_pages="100"} 1"#,
        r#"trtllm_num_requests_waiting 3
           trtllm_num_requests_running 4
           trtllm_kv_cache_utilization 0.5
           trtllm_kv_cache_tokens_per_block 16
           trtllm_kv_cache_max_blocks 100"#,
        r#"nv_inference_pending_request_count{model="ensemble"} 9
           nv_trt_llm_request_metrics{model="m",request_type="waiting"} 3
           nv_trt_llm_request_metrics{model="m",request_type="scheduled"} 4
           nv_trt_llm_request_metrics{model="m",request_type="max"} 64
           nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type="fraction"} 0.5
           nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type="tokens_per"} 16
           nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type="max"} 100"#,
    ];
    for page in pages {
        assert_eq!(load(&parse(page)), (Some(3), Some(4), Some(0.5), Some(1600)), "{page}");
    }
    assert_eq!(load(&parse("tgi_queue_size 3\ntgi_batch_current_size 4")), (Some(3), Some(4), None, None));
    assert_eq!(load(&parse("nv_inference_pending_request_count 3")), (Some(3), None, None, None));
}

#[test]
fn an_odd_value_is_unknown_and_the_rest_is_kept() {
    for odd in ["NaN", "+Inf", "-1", "1e300", "many", ""] {
        let page = format!(
            "vllm:num_requests_waiting {odd}\n<junk>\nvllm:num_requests_running 4\nvllm:kv_cache_usage_perc {odd}\n\
             vllm:cache_config_info{{block_size=\"16\",num_gpu_blocks=\"{odd}\"}} 1"
        );
        assert_eq!(load(&parse(&page)), (None, Some(4), None, None), "{odd}");
    }
}

#[test]
fn a_page_with_nothing_known_gives_nothing() {
    for page in ["", "<html></html>", "go_goroutines 7", "vllm:num_requests_waiting_by_reason 2"] {
        assert_eq!(Parser::default().parse(page.as_bytes()), None);
    }
}

#[test]
fn configured_names_come_first_and_an_empty_one_turns_its_field_off() {
    let parser = Parser::new(&serde_saphyr::from_str("waiting: q{state=held}\nkvUsage: ''").unwrap());
    let vllm = "vllm:num_requests_waiting 9\nvllm:num_requests_running 4\nvllm:kv_cache_usage_perc 0.5\n";
    let both = format!("{vllm}q{{state=\"held\"}} 3\nq{{state=\"done\"}} 70\nqq 1");
    assert_eq!(load(&parser.parse(both.as_bytes()).unwrap()), (Some(3), Some(4), None, None));
    assert_eq!(load(&parser.parse(vllm.as_bytes()).unwrap()), (Some(9), Some(4), None, None));
}

#[test]
fn names_from_a_page_are_bounded() {
    let page: String = (0..10_000).map(|n| format!("vllm:num_requests_running{{model_name=\"m{n}\"}} 0\n")).collect();
    assert_eq!(parse(&page).models.len(), MOST);
}

#[test]
#[ignore = "needs captured pages in the folder that USHER_CAPTURES names"]
fn whole_captured_pages_give_the_right_values() {
    let folder = std::path::PathBuf::from(std::env::var_os("USHER_CAPTURES").expect("USHER_CAPTURES is not set"));
    let read = |file: &str| Parser::default().parse(&std::fs::read(folder.join(file)).unwrap());
    for (file, expected) in [
        ("vllm-0.35-stub-metrics-idle.txt", (Some(0), Some(0), Some(0.0), Some(8192))),
        ("vllm-0.35-stub-metrics-load.txt", (Some(3), Some(2), Some(0.03131115459882583), Some(8192))),
        ("llamacpp-metrics-idle.txt", (Some(0), Some(0), None, None)),
        ("llamacpp-metrics-load.txt", (Some(3), Some(2), None, None)),
    ] {
        assert_eq!(load(&read(file).unwrap()), expected, "{file}");
    }
    assert_eq!(read("vllm-0.35-stub-metrics-dp2-lora.txt"), Some(two_engines_with_lora()));
    let after = read("vllm-0.35-stub-metrics-dp2-lora-after.txt").unwrap();
    assert_eq!(after.adapters, Some(Adapters { slots: 2, active: Vec::new() }));
    assert_eq!(read("kube-apiserver-metrics.txt"), None);
}

#[test]
fn queues_outside_the_usual_gauges_count() {
    let sglang = "sglang:num_queue_reqs 1\nsglang:num_running_reqs 8\n\
                  sglang:num_decode_prealloc_queue_reqs 40\nsglang:num_decode_transfer_queue_reqs 2\n";
    assert_eq!(load(&parse(sglang)), (Some(41), Some(10), None, None));
    assert_eq!(parse("lmdeploy:num_requests_waiting 2\nlmdeploy:num_api_requests_waiting 40\n").waiting, Some(42));
}

#[test]
fn vllms_gauges_are_read_under_any_prefix() {
    let page = b"# HELP x\nnew:num_requests_waiting 2\nnew:num_requests_running 5\nnew:kv_cache_usage_perc 0.25";
    assert_eq!(load(&Parser::default().parse_ranks(page).unwrap()[0]), (Some(2), Some(5), Some(0.25), None));
}

#[test]
fn an_old_vllms_blocks_are_shared_among_its_ranks() {
    let rank = |rank| {
        format!(
            "vllm:num_requests_running{{engine=\"{rank}\"}} 0\n\
             vllm:cache_config_info{{engine=\"{rank}\",block_size=\"16\",num_gpu_blocks=\"8000\"}} 1\n"
        )
    };
    let pages = Parser::default().parse_ranks([0, 1, 2, 3].map(rank).concat().as_bytes()).unwrap();
    assert_eq!(Vec::from_iter(pages.iter().map(|page| page.kv_tokens)), [Some(32_000); 4]);
}
