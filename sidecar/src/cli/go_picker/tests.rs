use super::*;

const HEAD: &str = "apiVersion: llm-d.ai/v1alpha1\nkind: EndpointPickerConfig\n";

fn run(words: &[&str], variables: &[&str]) -> Result<(String, Vec<String>), String> {
    let arguments = ["usher"].iter().chain(words).map(OsString::from).collect();
    let variable =
        |name: &str| variables.iter().find_map(|set| Some(set.strip_prefix(name)?.strip_prefix('=')?.into()));
    let translation = translate(arguments, variable).map_err(|error| format!("{error:#}"))?;
    Ok((translation.arguments[1..].join(" ".as_ref()).into_string().unwrap(), translation.notes))
}

fn line(line: &str) -> Result<(String, Vec<String>), String> {
    run(&Vec::from_iter(line.split_whitespace()), &[])
}

fn config(yaml: &str) -> Result<(String, Vec<String>), String> {
    run(&["serve", "--config-text", &format!("{HEAD}{yaml}")], &[])
}

#[test]
fn other_commands_and_usher_s_own_flags_are_left_alone() {
    for same in
        ["", "--help", "-V", "--dir d", "simulate -v", "--log-level debug init --dir d", "serve --dir d --supervise -h"]
    {
        assert_eq!(line(same), Ok((same.into(), vec![])));
    }
    assert_eq!(line("--log-format=json serve --dir d").unwrap().0, "serve --log-format=json --dir d");
}

#[test]
fn go_s_ways_to_write_a_flag_are_understood() {
    for (go, usher) in [
        ("-pool-name a --pool-name=b", "--pool-name=b"),
        ("-poolName p -grpcHealthPort 7", "--grpc-health-port=7 --pool-name=p"),
        ("--secure-serving --dir d", "--secure-serving=true --dir d"),
        ("-secure-serving=F", "--secure-serving=false"),
        ("--secure-serving false", "--secure-serving=false"),
        ("--cert-path= --dir d", "--dir d"),
        ("--endpoint-target-ports 1 --endpoint-target-ports=2", "--endpoint-target-ports=1 --endpoint-target-ports=2"),
        ("--endpoint-selector a=b", "--endpoint-selector=a=b"),
        ("--drain-timeout .5m", "--drain-timeout=30s"),
        ("--drain-timeout +1h0m0s", "--drain-timeout=1h"),
        ("--metrics-staleness-threshold 2000\u{b5}s", "--metrics-staleness-threshold=2ms"),
        ("--refresh-metrics-interval 0", "--refresh-metrics-interval=50ms"),
        ("--metrics-port 9", "--metrics-listen=0.0.0.0:9"),
        ("-v 2", "--log-level=info"),
        ("--v=4 --zap-encoder console", "--log-format=text --log-level=debug"),
        ("-v9", "--log-level=trace"),
        ("-v 5 --zap-log-level error", "--log-level=error"),
        ("--destination-endpoint-hint-metadata-namespace envoy.lb -dir d", "--dir d"),
    ] {
        assert_eq!(line(&format!("serve {go}")).unwrap().0, format!("serve {usher}"));
    }
}

#[test]
fn without_a_subcommand_go_s_defaults_apply_unless_something_else_is_set() {
    let (arguments, notes) = line("--pool-name p").unwrap();
    let defaults = "--compat-metrics=both --grpc-port=9002 --metrics-endpoint-auth=true";
    assert_eq!(arguments, format!("serve {defaults} --pool-name=p --pool-namespace=default --trust-headers=objective"));
    assert!(matches!(&notes[..], [note] if note.contains("--trust-headers")));

    let words = ["--pool-name=p", "--metrics-endpoint-auth=false", "--compat-metrics", "old"];
    let (arguments, notes) = run(&words, &["NAMESPACE=n", "USHER_GRPC_PORT=1", "USHER_TRUST_HEADERS=tenant"]).unwrap();
    assert_eq!(
        arguments,
        "serve --metrics-endpoint-auth=false --pool-name=p --compat-metrics old --trust-headers=tenant,objective"
    );
    assert_eq!(notes, [""; 0]);
}

#[test]
fn a_variable_means_what_its_flag_does() {
    for (flag, value, meaning) in [
        ("secure-serving", "F", "false"),
        ("drain-timeout", ".5m", "30s"),
        ("refresh-metrics-interval", "0", "50ms"),
        ("refresh-metrics-interval", "1000us", "1ms"),
    ] {
        let expected = format!("serve --{flag}={meaning}");
        assert_eq!(line(&format!("serve --{flag}={value}")).unwrap().0, expected);
        assert_eq!(run(&["serve"], &[&format!("{}={value}", variable_name(flag))]).unwrap().0, expected);
    }
    assert_eq!(
        run(&["serve", "--drain-timeout=1s"], &["USHER_DRAIN_TIMEOUT=.5m"]).unwrap().0,
        "serve --drain-timeout=1s"
    );
}

#[test]
fn a_swapped_image_keeps_the_go_picker_s_floor_on_the_scrape_period() {
    let by_variable = run(&["--pool-name=p"], &["USHER_REFRESH_METRICS_INTERVAL=1ms"]);
    for translation in [by_variable, line("--refresh-metrics-interval=1ms")] {
        assert!(translation.unwrap().0.contains("--refresh-metrics-interval=50ms"));
    }
}

#[test]
fn a_flag_without_meaning_gets_one_line() {
    let (arguments, notes) = line("serve --tracing=false --enable-pprof --lora-info-metric x --dir d").unwrap();
    assert_eq!(arguments, "serve --dir d");
    let named = Vec::from_iter(notes.iter().filter_map(|note| Some(note.split_once(" has no effect: ")?.0)));
    assert_eq!(named, ["--tracing", "--enable-pprof", "--lora-info-metric"]);
}

#[test]
fn what_is_unsafe_to_ignore_or_is_wrong_is_refused_by_name() {
    for bad in [
        "--metrics-client-ca-file ca.crt",
        "--metrics-cert-dir /tls",
        "--kubeconfig other",
        "--destination-endpoint-hint-key x-mine",
        "--secure-serving false",
        "--secure-serving=no",
        "--drain-timeout 5",
        "--metrics-port 99999",
        "--v --pool-name",
        "--pool-name",
        "--config-file a --config-text b",
    ] {
        let error = line(bad).unwrap_err();
        assert!(error.contains(bad.split([' ', '=']).next().unwrap()), "{bad}: {error}");
    }
}

#[test]
fn the_default_and_recommended_plugins_are_replaced_in_one_message() {
    let kinds = ["queue-scorer", "prefix-cache-affinity-filter", "inflight-load-producer", "single-profile-handler"];
    let (arguments, notes) = config(&format!("plugins: [{{type: {}}}]", kinds.join("}, {type: "))).unwrap();
    assert_eq!(arguments, "serve");
    let replaced = kinds.join(", ");
    assert_eq!(
        notes,
        [format!("EndpointPickerConfig read. Mapped: nothing. Replaced by usher's own policy: {replaced}.")]
    );
}

#[test]
fn limits_fairness_and_sources_become_flags() {
    let yaml = "
plugins:
- {type: max-score-picker, parameters: {maxNumOfEndpoints: 9}}
- {type: round-robin-fairness-policy}
- {type: metrics-data-source, parameters: {path: /stats, insecureSkipVerify: false}}
flowControl: {maxBytes: 1.5Ki, maxRequests: 1e3, defaultRequestTTL: 30s, priorityBands: []}
";
    let always = "--grpc-destinations=4 --model-server-metrics-https-insecure-skip-verify=false --model-server-metrics-path=/stats";
    let (arguments, notes) = config(&format!("{yaml}featureGates: [flowControl]")).unwrap();
    let queue = "--queue-max-bytes=1536 --queue-max-requests=1000 --queue-max-wait=30s --trust-headers=tenant";
    assert_eq!(arguments, format!("serve --empty-pool-wait=30s {always} {queue}"));
    assert!(notes[0].contains("--trust-headers=tenant") && notes[0].ends_with("Not used: flowControl.priorityBands."));

    let (arguments, notes) = config(&format!("{yaml}featureGates: [flowControl=false]")).unwrap();
    assert_eq!(arguments, format!("serve {always}"));
    assert!(notes[0].contains("feature gate is off"));
}

#[test]
fn empty_words_and_a_stray_false_after_an_idle_flag_are_ignored() {
    let (arguments, _) = run(&["--zap-encoder", "json", "", "", "--tracing", "false", ""], &[]).unwrap();
    assert_eq!(arguments, "serve --compat-metrics=both --grpc-port=9002 --log-format=json --trust-headers=objective");
}

#[test]
fn a_request_gets_a_prefiller_when_the_go_picker_s_could() {
    let named = "{deciders: {prefill: prefix-based-pd-decider}}";
    for (handler, decider, when) in [
        (named, "{nonCachedTokens: 16}", "auto"),
        (named, "{nonCachedTokens: 0}", "never"),
        (named, "{}", "never"),
        ("{}", "{nonCachedTokens: 16}", "never"),
        ("{stageOrder: prefill-first}", "{}", "always"),
    ] {
        let yaml = format!(
            "
plugins:
- {{type: prefix-based-pd-decider, parameters: {decider}}}
- {{type: disagg-profile-handler, parameters: {handler}}}
schedulingProfiles: [{{name: prefill}}, {{name: decode}}]
"
        );
        assert_eq!(config(&yaml).unwrap().0, format!("serve --disaggregation=llm-d --remote-prefill={when}"), "{yaml}");
    }
}

#[test]
fn profiles_and_their_filters_become_roles() {
    let yaml = "
plugins:
- {type: by-label, name: p, parameters: {label: tier, validValues: [p, q], allowsNoLabel: true}}
- {type: label-selector-filter, name: big, parameters: {matchLabels: {gpu: h100}, matchExpressions: [{key: spot, operator: DoesNotExist}]}}
- {type: always-disagg-pd-decider}
- {type: disagg-profile-handler, parameters: {profiles: {prefill: read}, deciders: {prefill: always-disagg-pd-decider}}}
schedulingProfiles:
- {name: read, plugins: [{pluginRef: p}, {pluginRef: big}]}
- {name: decode, plugins: [{pluginRef: big}]}
";
    let prefill = "--prefill-selector=tier in (p,q),gpu=h100,!spot;!tier,gpu=h100,!spot --remote-prefill=always";
    assert_eq!(
        config(yaml).unwrap().0,
        format!("serve --decode-selector=gpu=h100,!spot --disaggregation=llm-d {prefill}")
    );
    assert!(config("plugins: [{type: decode-filter}]").unwrap().0.ends_with("encode-prefill-decode);!llm-d.ai/role"));
}

#[test]
fn file_discovery_the_reporter_and_the_primary_port_become_flags() {
    let yaml = "
plugins:
- {type: file-discovery, parameters: {path: /etc/pods.yaml}}
- {type: data-parallel-profile-handler}
- {type: request-attribute-reporter, parameters: {attributes: [{key: {name: cost}, expression: a, condition: b}]}}
";
    let (arguments, _) = run(&["serve", "--pool-name=p", "--config-text", &format!("{HEAD}{yaml}")], &[]).unwrap();
    assert_eq!(
        arguments,
        "serve --endpoints-file=/etc/pods.yaml --grpc-primary-port=8000 --grpc-attribute=envoy.lb:cost=(b) ? (a) : 0"
    );
}

#[test]
fn a_flag_beats_the_config() {
    let yaml = format!("{HEAD}featureGates: [flowControl]");
    let (arguments, notes) = run(&["serve", "--config-text", &yaml, "--queue-max-wait", "1s"], &[]).unwrap();
    assert_eq!(arguments, "serve --empty-pool-wait=1m --queue-max-wait 1s");
    assert!(!notes[0].contains("queue-max-wait"));
}

#[test]
fn a_config_that_needs_more_or_is_wrong_is_refused_by_name() {
    for (yaml, cause) in [
        ("plugins: [{type: disagg-profile-handler}]", "disagg-profile-handler: there is no decode profile"),
        ("plugins: [{type: decode-filter}, {type: by-label}]", "by-label: it names no label"),
        ("plugins: [{type: encode-filter}]", "encode-filter (usher has no encode stage"),
        ("plugins: [{type: endpoint-attribute-filter}]", "endpoint-attribute-filter"),
        ("plugins: [{type: context-length-aware, parameters: {enableFiltering: true}}]", "context-length-aware"),
        ("plugins: [{type: home-made}]", "home-made"),
        ("plugins: [{type: metrics-data-source, parameters: {clientCertPath: a}}]", "clientCertPath"),
        ("plugins: [{name: a}]", "plugins[0]"),
        ("schedulingProfiles: [{name: a}, {name: b}]", "schedulingProfiles"),
        ("featureGates: [flowControl]\nflowControl: {maxBytes: lots}", "flowControl.maxBytes"),
    ] {
        let error = config(yaml).unwrap_err();
        assert!(error.contains(cause), "{yaml}: {error}");
    }
    assert!(run(&["serve", "--config-text", "objectives: {}"], &[]).unwrap_err().contains("goes in --config"));
}

#[test]
fn plugins_that_only_name_a_session_place_it_or_report_on_it_are_accepted() {
    assert!(config("plugins: [{type: agent-identity}, {type: thunder-agent}, {type: latency-reporter}]").is_ok());
}
