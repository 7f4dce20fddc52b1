//! A page of the manual, and the steps that it asks of its reader.

use std::{
    fs,
    path::{Path, PathBuf},
};

use usher_harness::root;

/// These need a GPU, a container engine or a build, so a block of them is only shown.
const NOT_RUN: [&str; 4] = ["vllm serve ", "python -m sglang.", "docker buildx build ", "cargo build "];

pub struct Page {
    /// From the root of the checkout.
    pub path: PathBuf,
    pub text: String,
}

pub enum Step {
    /// A block whose first line is a comment with a file's name.
    Save { name: String, content: String },
    /// A line of a `console` block that begins with `$`, and the lines that it is shown to print.
    Run { command: String, shown: Vec<String> },
}

impl Page {
    pub fn open(path: impl AsRef<Path>) -> Self {
        Self { text: fs::read_to_string(root().join(&path)).unwrap(), path: path.as_ref().into() }
    }

    pub fn all() -> Vec<Self> {
        let (mut pages, mut folders) = (vec![Self::open("README.md")], vec![root().join("docs")]);
        while let Some(folder) = folders.pop() {
            for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
                if path.is_dir() {
                    folders.push(path);
                } else if path.extension().is_some_and(|extension| extension == "md") {
                    pages.push(Self::open(path.strip_prefix(root()).unwrap()));
                }
            }
        }
        pages.sort_by(|a, b| a.path.cmp(&b.path));
        pages
    }

    /// The text outside code blocks.
    pub fn prose(&self) -> String {
        self.text.split("```").step_by(2).collect()
    }

    pub fn steps(&self) -> Vec<Step> {
        let mut steps = Vec::new();
        for block in self.text.split("```").skip(1).step_by(2) {
            let (language, content) = block.split_once('\n').unwrap();
            if language == "console" {
                steps.extend(format!("\n{content}").split("\n$ ").skip(1).map(command));
            } else if let Some(name) = content.lines().next().and_then(|line| line.strip_prefix("# ")) {
                steps.push(Step::Save { name: name.into(), content: content.into() });
            } else {
                assert!(NOT_RUN.iter().any(|program| content.contains(program)), "nothing runs this block:\n{content}");
            }
        }
        steps
    }
}

fn command(text: &str) -> Step {
    let lines: Vec<_> = text.lines().collect();
    let (command, shown) = lines.split_at(lines.iter().position(|line| !line.ends_with('\\')).unwrap() + 1);
    Step::Run { command: command.join("\n"), shown: shown.iter().map(|&line| line.into()).collect() }
}
