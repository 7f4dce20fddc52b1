//! Builds the filter module, which the binary embeds so that Envoy can stay the stock image.

use std::{
    env,
    error::Error,
    fs,
    path::PathBuf,
    process::{Command, Stdio},
};

/// Settings of the outer build that are wrong for wasm, or would make the inner build a clippy run.
const NOT_INHERITED: [&str; 5] =
    ["CARGO_BUILD_TARGET", "CARGO_MAKEFLAGS", "RUSTC", "RUSTC_WORKSPACE_WRAPPER", "RUSTC_WRAPPER"];

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    println!("cargo::rerun-if-env-changed=USHER_WASM");
    let module = match env::var("USHER_WASM") {
        Ok(path) => {
            println!("cargo::rerun-if-changed={path}");
            path
        }
        Err(_) => build(out.join("filter"))?,
    };
    fs::copy(&module, out.join("usher.wasm")).map_err(|error| format!("cannot read the module {module}: {error}"))?;
    Ok(())
}

fn build(target_dir: PathBuf) -> Result<String, Box<dyn Error>> {
    for input in ["filter", "wasm-build.sh", "Cargo.toml", "Cargo.lock"] {
        println!("cargo::rerun-if-changed=../{input}");
    }
    let mut script = Command::new("bash");
    script.arg("../wasm-build.sh").env("USHER_WASM_TARGET_DIR", target_dir).stderr(Stdio::inherit());
    for name in NOT_INHERITED {
        script.env_remove(name);
    }
    let output = script.output()?;
    if !output.status.success() {
        return Err("wasm-build.sh failed; to use a module built elsewhere, name it in USHER_WASM".into());
    }
    Ok(String::from_utf8(output.stdout)?.trim().into())
}
