//! `--retry-failed`: a second pod gets a request that the first fails before any output.

use usher_harness::{Gateway, MockPod, client, mock::SCRIPT_HEADER, until};

use crate::{refusal, streamed};

#[tokio::test]
async fn no_client_sees_a_pod_that_fails_before_its_first_token() {
    for script in ["500", "error", "opens", "headers"] {
        let pods = MockPod::pool(2);
        pods[0].state().script = Some(script);
        let gateway = Gateway::builder().pods(&pods).init(["--retry-failed", "--first-token-timeout=2s"]).start().await;
        until("the pod to be tried", async || {
            assert_eq!(
                gateway.post(&streamed(&fastrand::u64(..).to_string())).await.pod(),
                pods[1].address,
                "{script}"
            );
            pods[0].received() > 0
        })
        .await;
        gateway.settled().await;
        assert!(gateway.picks().await[0]["why"].as_str().unwrap().ends_with("failed"));
    }
}

#[tokio::test]
async fn a_request_is_run_twice_at_most_and_not_again_after_output() {
    let pods = MockPod::pool(4);
    let gateway = Gateway::builder().pods(&pods).init(["--retry-failed"]).start().await;
    let received = || pods.iter().map(MockPod::received).sum::<usize>();
    for (turn, (script, status, attempts)) in
        [("500", 500, 2), ("error", 500, 2), ("400", 400, 1)].repeat(8).into_iter().enumerate()
    {
        let (before, request) = (received(), client::post(&streamed(&turn.to_string()), &[(SCRIPT_HEADER, script)]));
        assert_eq!((gateway.send(request).await.status, received() - before), (status, attempts), "{script}");
    }
    gateway.settled().await;
    assert!(gateway.endpoints().await.iter().all(|row| row["state"] != "ejected"), "the requests were at fault");

    let before = received();
    let mut stream =
        client::open(gateway.listen, client::post(&streamed("a"), &[(SCRIPT_HEADER, "reset")])).await.unwrap();
    stream.chunk().await.unwrap();
    pods.iter().for_each(MockPod::release);
    assert!(stream.finish().await.is_err() && received() == before + 1);
}

#[test]
fn an_envoy_that_would_garble_held_responses_is_refused() {
    let error = refusal(&["--retry-failed", "--envoy-version=1.36"], "");
    assert!(error.contains("--retry-failed needs Envoy 1.40 or later, and this is 1.36"), "{error}");
}
