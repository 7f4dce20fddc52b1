//! For programs that listen on every interface: a network namespace that has only loopback.

use std::process::Command;

const VARIABLE: &str = "USHER_TEST_ISOLATED";

pub fn is_isolated() -> bool {
    std::env::var_os(VARIABLE).is_some()
}

/// Runs this program again in such a namespace, with these arguments, and checks that it passes.
pub fn run_isolated(arguments: impl IntoIterator<Item = String>) {
    let mut again = Command::new("unshare");
    again.args(["--net", "--map-root-user", "sh", "-ec", r#"ip link set lo up; exec "$@""#, "sh"]);
    again.arg(std::env::current_exe().unwrap()).args(arguments).env(VARIABLE, "1");
    assert!(again.status().unwrap().success());
}

/// Returns whether the calling test is in such a namespace. If not, it has now been run in one. Nothing can be downloaded
/// there, so `prepare` comes first.
pub fn isolate_test(prepare: impl FnOnce()) -> bool {
    if !is_isolated() {
        prepare();
        let test = std::thread::current().name().unwrap().to_owned();
        run_isolated([&test, "--exact", "--ignored", "--nocapture"].map(String::from));
    }
    is_isolated()
}
