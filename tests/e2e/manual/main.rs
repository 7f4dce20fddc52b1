//! The manual: its links lead somewhere, its flags exist, and its commands do what it shows.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod cluster;
#[allow(dead_code, reason = "the deployment suite uses the rest")]
#[path = "../deployment/kubelet.rs"]
mod kubelet;
mod output;
mod page;
mod prose;
mod reader;
mod terminal;

use self::{cluster::Cluster, page::Page, reader::follow, terminal::Terminal};

/// The other guides use the pool that this one starts.
const FIRST_GUIDE: &str = "docs/guides/kubernetes.md";

#[tokio::test(flavor = "multi_thread")]
async fn the_tutorial_does_what_it_shows() {
    follow(&Page::open("docs/tutorial.md"), Terminal::open(None), async |command, _| command.into()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn every_guide_does_what_it_shows() {
    let mut guides = Page::all();
    guides.retain(|page| page.path.starts_with("docs/guides"));
    guides.sort_by_key(|page| !page.path.ends_with(FIRST_GUIDE));
    let mut cluster = Cluster::start().await;
    for guide in &guides {
        let terminal = Terminal::open(Some(&cluster.plane.kubeconfig()));
        follow(guide, terminal, async |command, ip| cluster.stand_in(command, ip).await).await;
    }
}
