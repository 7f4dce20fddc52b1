//! TLS and tokens.

use tempfile::TempDir;
use usher_harness::{
    Process, free_address, get,
    mock::vllm_page,
    pages::{Pages, certify},
    until, usher,
};

use crate::{failing, gateway, lines, save, waiting};

#[tokio::test]
async fn a_certificate_is_checked_unless_the_operator_says_not_to() {
    let (dir, addresses) = (TempDir::new().unwrap(), [free_address(), free_address(), free_address()]);
    let [by_ip, by_name, stranger] = [&*addresses[0].ip().to_string(), "llm.example", "stranger"].map(certify);
    let ca_file = dir.path().join("ca.pem");
    save(&ca_file, &format!("\u{feff}# two authorities\n{}{}", by_ip.0, by_name.0).replace('\n', "\r\n"));
    let mut servers = Vec::new();
    for (address, (_, tls)) in addresses.into_iter().zip([by_ip, by_name, stranger]) {
        servers.push(Pages::at(address, Some(tls), vllm_page(1, 0, 0.0)).await);
    }

    let with_ca = format!("--model-server-metrics-ca-file={}", ca_file.display());
    for (flags, trusted) in [
        (String::new(), [false, false, false]),
        (with_ca.clone(), [true, false, false]),
        (format!("{with_ca} --model-server-metrics-tls-server-name=llm.example"), [false, true, false]),
        ("--model-server-metrics-https-insecure-skip-verify=true".into(), [true, true, true]),
    ] {
        let flags = format!("--model-server-metrics-scheme=https --refresh-metrics-interval=200ms {flags}");
        let gateway = gateway(addresses, &flags).await;
        for (address, trusted) in addresses.into_iter().zip(trusted) {
            match trusted {
                true => waiting(&gateway, address, 1).await,
                false => failing(&gateway, address, "invalid peer certificate").await,
            };
        }
    }
}

#[tokio::test]
async fn a_token_may_rotate_outlives_its_file_and_is_shown_nowhere() {
    let (dir, server) = (TempDir::new().unwrap(), Pages::serving(vllm_page(1, 0, 0.0)).await);
    let file = dir.path().join("token");
    save(&file, "\u{feff}first-secret\r\n");
    server.require("/metrics", "first-secret");
    let flags = format!("--log-level=trace --model-server-metrics-token-file={}", file.display());
    let gateway = gateway([server.address], &flags).await;
    waiting(&gateway, server.address, 1).await;

    server.require("/metrics", "second-secret");
    failing(&gateway, server.address, "401 Unauthorized; check --model-server-metrics-token-file").await;
    server.set("/metrics", vllm_page(2, 0, 0.0));
    save(&file, "second-secret");
    waiting(&gateway, server.address, 2).await;

    std::fs::remove_file(&file).unwrap();
    gateway.sidecar.logs("reading a token failed").await;
    server.set("/metrics", vllm_page(3, 0, 0.0));
    waiting(&gateway, server.address, 3).await;

    until("the models to be asked for", async || server.seen("/v1/models").requests > 0).await;
    assert_eq!(server.seen("/v1/models").authorization, None);
    assert!(lines(&gateway, "-secret").is_empty());
    assert!(!get(gateway.debug, "/debug/config").await.text().contains("-secret"));
}

#[tokio::test]
async fn a_wrong_setting_stops_the_start_and_is_named() {
    let dir = TempDir::new().unwrap();
    for (name, text) in [
        ("empty", "\n"),
        ("lines", "one-secret\ntwo-secret"),
        ("spec.yaml", "modelServerMetrics: {waiting: 'sum(queue)'}"),
        ("field.yaml", "modelServerMetrics: {queued: queue}"),
    ] {
        save(&dir.path().join(name), text);
    }
    for (flags, message) in [
        ("--model-server-metrics-token-file=absent", "--model-server-metrics-token-file: cannot read absent"),
        ("--model-server-api-key-file=empty", "--model-server-api-key-file: empty is empty"),
        ("--model-server-api-key-file=lines", "on one line"),
        ("--model-server-metrics-ca-file=lines", "needs --model-server-metrics-scheme https"),
        ("--model-server-metrics-ca-file=lines --model-server-metrics-scheme=https", "holds no PEM certificate"),
        ("--model-server-metrics-path=metrics", "such as /metrics"),
        ("--refresh-metrics-interval=soon", "--refresh-metrics-interval"),
        ("--config=spec.yaml", "modelServerMetrics.waiting"),
        ("--config=field.yaml", "queued"),
    ] {
        let mut command = usher();
        command.current_dir(&dir).args(["serve", "--dir=."]).args(flags.split(' '));
        command
            .args(["endpoints", "metrics-listen", "debug-listen"].map(|flag| format!("--{flag}={}", free_address())));
        let mut sidecar = Process::spawn("sidecar", &mut command);
        assert!(!sidecar.exit().await.success());
        assert!(sidecar.log().contains(message) && !sidecar.log().contains("-secret"), "{flags}");
    }
}
