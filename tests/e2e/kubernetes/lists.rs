//! The sources that need no cluster.

use std::{fs, net::SocketAddr, os::unix::fs::symlink};

use tempfile::TempDir;
use usher_harness::{Gateway, MockPod, Process, free_address, usher};

use crate::observed::Observed as _;

#[tokio::test]
async fn a_list_takes_addresses_and_names_and_counts_each_address_once() {
    let (plain, named) = (MockPod::start(), MockPod::at(SocketAddr::from(([127, 0, 0, 1], 0))));
    let name = format!("localhost:{}", named.address.port());
    let list = format!("--endpoints={0}, {0},{name},{1}", plain.address, named.address);
    let gateway = Gateway::builder().serve([list]).start().await;
    gateway.routes_to(&[plain.address, named.address]).await;

    let rows = gateway.endpoints().await;
    assert_eq!(rows.len(), 3);
    let twin = rows.iter().find(|row| row["name"] == name).unwrap();
    assert_eq!(twin["reason"], format!("it has the same address as {}", named.address));
}

#[tokio::test]
async fn a_file_is_followed_and_a_bad_edit_keeps_the_last_good_list() {
    let (pods, folder) = (MockPod::pool(2), TempDir::new().unwrap());
    let (a, b, file) = (pods[0].address, pods[1].address, folder.path().join("endpoints"));
    fs::write(&file, format!("\u{feff}# from Windows\r\n{a}\r\n")).unwrap();
    let gateway = Gateway::builder().serve(["--endpoints-file".as_ref(), file.as_os_str()]).start().await;
    gateway.routes_to(&[a]).await;

    fs::write(&file, format!("{a}\n{b}\n")).unwrap();
    gateway.routes_to(&[a, b]).await;

    // As the kubelet updates a ConfigMap.
    let publish = |version: &str, text: String| {
        fs::write(folder.path().join(version), text).unwrap();
        symlink(version, folder.path().join("link")).unwrap();
        fs::rename(folder.path().join("link"), &file).unwrap();
    };
    publish("1", format!("{b}\nhttp://{a}\n"));
    gateway.reports("line 2").await;
    fs::remove_file(&file).unwrap();
    gateway.reports("cannot read").await;
    gateway.routes_to(&[a, b]).await;

    publish("2", b.to_string());
    gateway.routes_to(&[b]).await;
    assert_eq!(gateway.problem().await, None);
    assert_eq!(gateway.lines("reloading the endpoints file failed").len(), 1);
    assert_eq!(gateway.lines("reloading the endpoints file recovered").len(), 1);

    publish("3", "# none today\n".into());
    gateway.reports("the file lists no endpoints").await;
    gateway.routes_to(&[]).await;
}

#[tokio::test]
async fn a_source_that_cannot_work_stops_the_start_with_its_cause() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("bad"), "10.0.0.1:8000\n10.0.0.2\n").unwrap();
    for (flag, cause) in [
        ("--endpoints-file=absent", "cannot read absent"),
        ("--endpoints-file=.", "not a regular file"),
        ("--endpoints-file=bad", "it has no port"),
        ("--pool-name=main", "found no Kubernetes credentials"),
    ] {
        let mut command = usher();
        command.current_dir(&folder).args(["serve", "--dir=.", flag]);
        command.args([format!("--metrics-listen={}", free_address()), format!("--debug-listen={}", free_address())]);
        let mut sidecar = Process::spawn("sidecar", &mut command);
        assert_eq!(sidecar.exit().await.code(), Some(1));
        assert!(sidecar.log().contains(cause) && sidecar.log().lines().count() == 1, "{flag}");
    }
}
