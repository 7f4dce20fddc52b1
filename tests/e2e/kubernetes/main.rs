//! Discovery, through real Envoy and against a real kube-apiserver with etcd.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod lists;
mod logs;
mod observed;
mod outages;
mod pods;
mod pools;
mod site;

use usher_harness::control_plane::ControlPlane;

/// An API server takes seconds to start, so the scenarios that leave it running share one, in a namespace each.
#[tokio::test]
async fn scenarios_on_a_healthy_cluster() {
    let plane = ControlPlane::start().await;
    let membership = async {
        pods::an_ineligible_pod_gets_no_new_requests_and_its_streams_finish(&plane).await;
        pods::a_restart_in_place_forgets_the_pods_prefixes(&plane).await;
        pods::missing_rights_are_one_message_until_they_are_granted(&plane).await;
        pods::a_list_of_several_pages_is_whole(&plane).await;
        pools::a_pool_is_followed_from_before_its_crd_to_its_deletion(&plane).await;
        pools::the_experimental_group_is_followed_too(&plane).await;
    };
    let logs = async {
        logs::no_exclusion_is_silent(&plane).await;
        logs::a_rollout_of_100_pods_takes_a_few_lines_and_events(&plane).await;
    };
    tokio::join!(membership, logs, logs::a_steady_pool_logs_nothing(&plane));
}
