//! Turns the scheduling profiles of an EndpointPickerConfig, and their label filters, into flags.

use anyhow::{Context as _, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::plugins::{Plugin, Role};

const DECODERS: [&str; 2] = ["llm-d.ai/role in (decode,prefill-decode,both,encode-prefill-decode)", "!llm-d.ai/role"];
const PREFILLERS: &str = "llm-d.ai/role in (prefill,encode-prefill,prefill-decode,both,encode-prefill-decode)";

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Profile {
    name: String,
    plugins: Option<Vec<Reference>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Reference {
    plugin_ref: String,
}

pub fn flags(profiles: &[Profile], plugins: &[Plugin]) -> anyhow::Result<Vec<(&'static str, String)>> {
    let selector = |flag, profile: Option<&Profile>| {
        let is_in = |plugin: &&Plugin| {
            profile.is_none_or(|profile| profile.plugins.iter().flatten().any(|it| it.plugin_ref == plugin.name()))
        };
        Ok(all_of(plugins.iter().filter(is_in))?.map(|selector| (flag, selector)))
    };
    let Some(handler) = plugins.iter().find(|plugin| plugin.role() == Role::Disaggregation) else {
        ensure!(
            profiles.len() < 2,
            "it needs what usher lacks: several schedulingProfiles that are not prefill and decode"
        );
        return selector("decode-selector", profiles.first()).map(Vec::from_iter);
    };

    let profile = |stage: &str| {
        let names = [&handler.parameter("profiles")[stage], handler.parameter(&format!("{stage}Profile"))];
        let name = names.into_iter().find_map(Value::as_str).unwrap_or(stage);
        profiles.iter().find(|profile| profile.name == name)
    };
    ensure!(profile("encode").is_none(), "it needs what usher lacks: an encode stage");
    let decode = profile("decode").with_context(|| format!("{}: there is no decode profile", handler.kind))?;
    let mut flags = Vec::from_iter(selector("decode-selector", Some(decode))?);
    if let Some(prefill) = profile("prefill") {
        flags.extend(selector("prefill-selector", Some(prefill))?);
        flags.extend([("disaggregation", "llm-d".into()), ("remote-prefill", remote_prefill(handler, plugins).into())]);
    }
    Ok(flags)
}

fn remote_prefill(handler: &Plugin, plugins: &[Plugin]) -> &'static str {
    let names = [
        &handler.parameter("deciders")["prefill"],
        handler.parameter("prefillDeciderPluginName"),
        handler.parameter("deciderPluginName"),
    ];
    let name = names.into_iter().find_map(Value::as_str);
    let is_unset = |value: &Value| value.is_null() || value == 0;
    match plugins.iter().find(|plugin| Some(plugin.name()) == name) {
        Some(decider) if decider.kind.starts_with("always") => "always",
        Some(decider) if decider.kind.starts_with("prefix") && is_unset(decider.parameter("nonCachedTokens")) => {
            "never"
        }
        None if handler.parameter("stageOrder") == "prefill-first" => "always",
        // The older handler has a decider built in.
        None if handler.kind != "pd-profile-handler" => "never",
        _ => "auto",
    }
}

/// The selector for the pods that pass all the label filters among these plugins, if there are any.
fn all_of<'a>(plugins: impl Iterator<Item = &'a Plugin>) -> anyhow::Result<Option<String>> {
    let mut product = vec![String::new()];
    for plugin in plugins.filter(|plugin| plugin.role() == Role::LabelFilter) {
        let own = alternatives(plugin).context(plugin.name().to_owned())?;
        let both = |a: &String, b: &String| format!("{a},{b}").trim_matches(',').to_owned();
        product = product.iter().flat_map(|a| own.iter().map(move |b| both(a, b))).collect();
    }
    Ok(Some(product.join(";")).filter(|selector| !selector.is_empty()))
}

/// The selectors of which a pod must match one to pass the filter.
fn alternatives(filter: &Plugin) -> anyhow::Result<Vec<String>> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    let set = |values: &Value| Vec::from_iter(values.as_array().into_iter().flatten().map(text)).join(",");
    match filter.kind.as_str() {
        "decode-filter" => Ok(DECODERS.map(String::from).into()),
        "prefill-filter" => Ok(vec![PREFILLERS.into()]),
        "by-label" => {
            let label = filter.parameter("label").as_str().context("it names no label")?;
            let unlabelled = (filter.parameter("allowsNoLabel") == true).then(|| format!("!{label}"));
            Ok([format!("{label} in ({})", set(filter.parameter("validValues")))]
                .into_iter()
                .chain(unlabelled)
                .collect())
        }
        _ => {
            let labels = filter.parameter("matchLabels").as_object().into_iter().flatten();
            let mut terms = Vec::from_iter(labels.map(|(key, value)| format!("{key}={}", text(value))));
            for expression in filter.parameter("matchExpressions").as_array().into_iter().flatten() {
                let key = expression["key"].as_str().context("an expression has no key")?;
                let values = set(&expression["values"]);
                terms.push(match expression["operator"].as_str() {
                    Some("In") => format!("{key} in ({values})"),
                    Some("NotIn") => format!("{key} notin ({values})"),
                    Some("Exists") => key.into(),
                    Some("DoesNotExist") => format!("!{key}"),
                    _ => bail!("an operator is In, NotIn, Exists or DoesNotExist"),
                });
            }
            Ok(vec![terms.join(",")])
        }
    }
}
