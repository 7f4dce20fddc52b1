//! Follows a page step by step, as its reader would.

use std::net::IpAddr;

use usher_harness::{eventually, until};

use crate::{
    output::shows,
    page::{Page, Step},
    terminal::Terminal,
};

/// `stand_in` gives what to run for a command, in a terminal at an IP.
pub async fn follow(page: &Page, mut terminal: Terminal, mut stand_in: impl AsyncFnMut(&str, IpAddr) -> String) {
    let steps = page.steps();
    assert!(!steps.is_empty(), "{} has nothing to run", page.path.display());
    for step in steps {
        match step {
            Step::Save { name, content } => terminal.save(&name, &content),
            Step::Run { command, shown } => {
                let command = stand_in(&command, terminal.ip).await;
                run(&mut terminal, &command, &shown).await;
            }
        }
    }
}

/// A command that shows no output must succeed. Any other is repeated until it prints what is shown, since the programs
/// before it may still be starting.
async fn run(terminal: &mut Terminal, command: &str, shown: &[String]) {
    let what = format!("`{command}` to print {shown:#?}");
    let number = match shown {
        [] => {
            let (succeeded, number) = terminal.run(command).await;
            assert!(succeeded, "`{command}` failed");
            number
        }
        [shown @ .., last] if last == "^C" => {
            let (_, number) = terminal.run(&format!("{command} &")).await;
            until(&what, async || shows(&terminal.output(number), shown)).await;
            assert!(terminal.run("kill -INT $!; wait $!").await.0, "`{command}` did not stop cleanly");
            number
        }
        _ => {
            let attempt = async || {
                let (_, number) = terminal.run(command).await;
                shows(&terminal.output(number), shown).then_some(number)
            };
            eventually(&what, attempt).await
        }
    };
    println!("$ {command}\n{}", terminal.output(number));
}
