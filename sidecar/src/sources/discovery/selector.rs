//! Label selectors that usher matches by itself.

use std::{collections::BTreeMap, str::FromStr};

use anyhow::{Context as _, ensure};
use kube::core::{Expression, SelectorExt as _};
use serde::Serialize;

pub type Labels = BTreeMap<String, String>;

/// Kubernetes' syntax, and `;` between selectors of which any will do.
#[derive(Clone, Debug, Serialize)]
#[serde(transparent)]
pub struct Selector {
    text: String,
    #[serde(skip)]
    alternatives: Vec<kube::core::Selector>,
}

impl Selector {
    pub fn matches(&self, labels: &Labels) -> bool {
        self.alternatives.iter().any(|selector| selector.matches(labels))
    }
}

impl FromStr for Selector {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let alternative = |text: &str| {
            let mut in_set = false;
            let terms = text.split(|sign| {
                in_set = (in_set || sign == '(') && sign != ')';
                sign == ',' && !in_set
            });
            terms.map(|term| expression(term.trim()).with_context(|| format!("{:?}", term.trim()))).collect()
        };
        let alternatives = text.split(';').map(alternative).collect::<anyhow::Result<_>>();
        Ok(Self { text: text.into(), alternatives: alternatives.map_err(|error| anyhow::anyhow!("{error:#}"))? })
    }
}

fn expression(term: &str) -> anyhow::Result<Expression> {
    if let Some((head, set)) = term.strip_suffix(')').and_then(|term| term.split_once('(')) {
        let values = set.split(',').map(value).collect::<Result<_, _>>()?;
        return match head.split_whitespace().collect::<Vec<_>>()[..] {
            [name, "in"] => Ok(Expression::In(key(name)?, values)),
            [name, "notin"] => Ok(Expression::NotIn(key(name)?, values)),
            _ => anyhow::bail!("write KEY in (VALUES) or KEY notin (VALUES)"),
        };
    }
    Ok(match (term.split_once("!="), term.split_once("==").or(term.split_once('=')), term.strip_prefix('!')) {
        (Some((name, text)), ..) => Expression::NotEqual(key(name)?, value(text)?),
        (_, Some((name, text)), _) => Expression::Equal(key(name)?, value(text)?),
        (.., Some(name)) => Expression::DoesNotExist(key(name)?),
        _ => Expression::Exists(key(term)?),
    })
}

pub fn key(text: &str) -> anyhow::Result<String> {
    ensure!(!text.trim().is_empty(), "a label needs a name");
    text.splitn(2, '/').try_for_each(|part| value(part).map(drop))?;
    Ok(text.trim().into())
}

pub fn value(text: &str) -> anyhow::Result<String> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    ensure!(text.trim().bytes().all(is_allowed), "a label has only letters, digits, '-', '_' and '.'");
    Ok(text.trim().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_kubernetes_is_matched() {
        let labels = Labels::from([("a.b/gpu".into(), "h100".into()), ("zone".into(), "x".into())]);
        let matches = |text: &str| text.parse::<Selector>().unwrap().matches(&labels);
        assert!(
            ["a.b/gpu = h100", "zone==x,!spot", "zone in (y, x),a.b/gpu", "spot notin (a,b)", "zone=y;zone!=y"]
                .map(matches)
                == [true; 5]
        );
        assert!(["zone=y", "zone=x,spot", "!zone", "zone notin (x)"].map(matches) == [false; 4]);
        for mistake in ["", "a=b,", "a in b", "a (b)", "a=b c", "a=b;"] {
            assert!(mistake.parse::<Selector>().is_err(), "{mistake}");
        }
    }
}
