//! A panic on any thread or task ends the process. Otherwise the sidecar would limp on without that task while its
//! probes pass. Envoy routes by itself until the sidecar has been restarted.

use std::panic::PanicHookInfo;

use super::log;

/// The status that Rust gives a panic. A supervisor tells it from the 1 that means wrong settings.
const CRASHED: i32 = 101;

pub fn exit_on_panic() {
    std::panic::set_hook(Box::new(|panic| {
        report(panic);
        log::flush();
        std::process::exit(CRASHED);
    }));
}

fn report(panic: &PanicHookInfo) {
    // A message that was put together at run time may quote a prompt, as the message for a bad string index does.
    let cause = panic.payload().downcast_ref::<&'static str>();
    let location = panic.location().map(ToString::to_string);
    let thread = std::thread::current();
    tracing::error!(location, thread = thread.name(), cause, "usher has hit a bug and must stop");
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use tracing::level_filters::LevelFilter;

    use super::*;

    const IS_VICTIM: &str = "USHER_TEST_IS_VICTIM";

    /// Runs itself again, as the process that is to panic.
    #[tokio::test]
    async fn a_panic_in_a_detached_task_ends_the_process_and_its_text_is_not_logged() {
        if std::env::var_os(IS_VICTIM).is_some() {
            log::start(log::Args { log_level: LevelFilter::INFO, log_format: log::Format::Json });
            exit_on_panic();
            let prompt = String::from("é, the secret");
            let _ = tokio::spawn(async move { prompt[1..].len() }).await;
            std::process::exit(0);
        }
        let mut victim = Command::new(std::env::current_exe().unwrap());
        let output = victim.arg("a_panic_in_a_detached_task").env(IS_VICTIM, "1").output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(CRASHED));
        assert!(log.contains("must stop") && log.contains("base/panic.rs") && !log.contains("secret"), "{log}");
    }
}
