//! Pages that are not read, and what the log says of them.

use futures::future::join_all;
use usher_harness::{
    Gateway, MockPod, chat, free_address, get,
    mock::vllm_page,
    pages::{Pages, Reply},
    process::Signal,
    until,
};

use crate::{failing, gateway, lines, row, waiting};

#[tokio::test]
async fn a_thousand_failed_scrapes_and_a_recovery_are_two_lines() {
    let server = Pages::serving(vllm_page(1, 0, 0.0)).await;
    let gateway = gateway([server.address], "--refresh-metrics-interval=1ms --log-level=debug").await;
    assert_eq!(get(gateway.debug, "/debug/config").await.json()["scrape"]["refreshMetricsInterval"], "1ms");
    waiting(&gateway, server.address, 1).await;
    server.set("/metrics", Reply::Status(500));
    server.asked("/metrics", 1000).await;
    assert_eq!(failing(&gateway, server.address, "500").await["state"], "ready");
    server.set("/metrics", vllm_page(2, 0, 0.0));
    assert!(waiting(&gateway, server.address, 2).await["metrics_error"].is_null());

    let [failed, recovered] = &lines(&gateway, "scrape")[..] else { panic!("not two lines") };
    assert_eq!([&failed["message"], &recovered["message"]], ["metrics scrape failed", "metrics scrape recovered"]);
    assert_eq!(failed["subject"], server.address.to_string());
    assert!(recovered["failures"].as_u64().unwrap() >= 1000);
    assert!(server.connections() < 50, "an error must not cost a connection");
}

#[tokio::test]
async fn an_outage_of_a_hundred_pages_is_a_few_lines() {
    let servers = join_all((0..100).map(|_| Pages::serving(Reply::Status(503)))).await;
    let gateway = gateway(servers.iter().map(|server| server.address), "--refresh-metrics-interval=200ms").await;
    let with_errors = async || gateway.endpoints().await.iter().filter(|row| row["metrics_error"].is_string()).count();
    until("every scrape to fail", async || with_errors().await == 100).await;
    servers.iter().for_each(|server| server.set("/metrics", vllm_page(0, 0, 0.0)));
    until("every scrape to recover", async || with_errors().await == 0).await;
    assert_eq!((lines(&gateway, "scrape failed").len(), lines(&gateway, "scrape recovered").len()), (4, 4));
}

#[tokio::test]
async fn a_useless_page_is_one_line_with_its_cause_and_troubles_no_other() {
    let good = Pages::serving(vllm_page(1, 0, 0.0)).await;
    let causes = ["larger than 4 MiB", "modelServerMetrics", "--model-server-metrics-path"];
    let bad = join_all([Reply::Endless, "go_goroutines 7".into(), Reply::Status(404)].map(Pages::serving)).await;
    let gateway = gateway(bad.iter().chain([&good]).map(|server| server.address), "").await;
    for (server, cause) in bad.iter().zip(causes) {
        let row = failing(&gateway, server.address, cause).await;
        assert!(row["waiting"].is_null() && row["state"] == "ready", "{row}");
        server.asked("/metrics", 3).await;
        assert_eq!(lines(&gateway, &format!("{}/metrics", server.address)).len(), 1);
    }
    waiting(&gateway, good.address, 1).await;
}

#[tokio::test]
async fn a_page_that_hangs_is_unknown_is_asked_once_and_its_pod_still_serves() {
    let (pod, clock) = (MockPod::start(), Pages::serving(vllm_page(500, 0, 0.99)).await);
    let flags = ["--refresh-metrics-interval=5ms", "--metrics-staleness-threshold=1s"];
    let gateway = Gateway::builder().endpoints([pod.address, clock.address]).serve(flags).start().await;
    waiting(&gateway, pod.address, 0).await;

    let (start, before) = {
        let mut state = pod.state();
        state.metrics_hang = true;
        (std::time::Instant::now(), state.scrapes)
    };
    clock.asked("/metrics", 50).await;
    let row = row(&gateway, pod.address, "the values to go stale", |row| row["waiting"].is_null()).await;
    assert!(row["kv_usage"].is_null() && row["state"] == "ready", "{row}");
    // Only the deadline of 10 s lets another scrape start.
    assert!((pod.state().scrapes - before) as u64 <= 1 + start.elapsed().as_secs() / 10);

    clock.stop().await;
    assert_eq!(gateway.post(&chat(["hello"])).await.pod(), pod.address);
    pod.state().metrics_hang = false;
    waiting(&gateway, pod.address, 0).await;
}

#[tokio::test]
async fn only_the_serving_port_takes_a_pod_out_by_refusing() {
    let (open, closed) = (Pages::serving(vllm_page(0, 0, 0.0)).await, free_address());
    for flags in [String::new(), format!("--model-server-metrics-port={}", free_address().port())] {
        let gateway = gateway([open.address, closed], &flags).await;
        row(&gateway, closed, "the pod to be taken out", |row| row["state"] == "ejected").await;
        let reopened = Pages::at(closed, None, vllm_page(0, 0, 0.0)).await;
        row(&gateway, closed, "the pod to return", |row| row["state"] == "ready").await;
        assert_eq!(gateway.endpoint(open.address).await["state"], "ready");
        reopened.stop().await;
    }
}

#[tokio::test]
async fn a_pod_that_refused_stays_out_when_its_host_falls_silent() {
    let address = free_address();
    let gateway = gateway([address], "").await;
    row(&gateway, address, "the pod to be taken out", |row| row["state"] == "ejected").await;

    // A listener whose queue is full drops what else comes, as a host that has vanished does.
    gateway.sidecar.signal(Signal::STOP);
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind(address).unwrap();
    let (_listener, _queued) = (socket.listen(0).unwrap(), tokio::net::TcpStream::connect(address).await.unwrap());
    gateway.sidecar.signal(Signal::CONT);
    assert_eq!(failing(&gateway, address, "no complete response").await["state"], "ejected");
}
