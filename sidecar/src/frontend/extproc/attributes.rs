//! Figures that are worked out from a response's token counts and left in the gateway's metadata, as for a rate limit.

use std::{collections::HashMap, str::FromStr, sync::Arc};

use cel::{Context, Program, Value};
use serde::Serialize;
use usher_api::response::Usage;

#[derive(Clone, Debug, Serialize)]
pub struct Attribute {
    pub namespace: String,
    pub name: String,
    expression: String,
    #[serde(skip)]
    program: Arc<Program>,
}

impl FromStr for Attribute {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (key, expression) = text.split_once('=').ok_or("write NAMESPACE:NAME=EXPRESSION")?;
        let (namespace, name) = key.split_once(':').unwrap_or(("envoy.lb", key));
        if namespace.is_empty() || name.is_empty() {
            return Err("the attribute needs a name".into());
        }
        let program =
            Program::compile(expression).map_err(|error| format!("that is not an expression of CEL: {error}"))?;
        Ok(Self {
            namespace: namespace.into(),
            name: name.into(),
            expression: expression.into(),
            program: program.into(),
        })
    }
}

impl Attribute {
    /// None for zero, and if the expression fails.
    pub fn of(&self, usage: Usage) -> Option<f64> {
        let prompt = f64::from(usage.prompt_tokens?);
        let output = f64::from(usage.output_tokens.unwrap_or(0));
        let counts = [("prompt_tokens", prompt), ("completion_tokens", output), ("total_tokens", prompt + output)];
        let details = usage.cached_tokens.map(f64::from);
        // CEL does not mix whole numbers with others, and an expression may be written for either.
        [|count: f64| Value::Float(count), |count: f64| Value::Int(count as i64)]
            .into_iter()
            .find_map(|number| {
                let mut fields: HashMap<_, _> = counts.map(|(name, count)| (name, number(count))).into();
                fields.extend(details.map(|cached| {
                    ("prompt_tokens_details", HashMap::from([("cached_tokens", number(cached))]).into())
                }));
                let mut context = Context::default();
                context.add_variable_from_value("usage", fields);
                match self.program.execute(&context).ok()? {
                    Value::Int(value) => Some(value as f64),
                    Value::UInt(value) => Some(value as f64),
                    Value::Float(value) => Some(value.trunc()),
                    _ => None,
                }
            })
            .filter(|&value| value != 0.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_expression_sees_the_counts_as_either_kind_of_number() {
        let usage = Usage { prompt_tokens: Some(10), cached_tokens: None, output_tokens: Some(3) };
        let value = |expression: &str| format!("cost={expression}").parse::<Attribute>().unwrap().of(usage);
        assert_eq!(value("usage.prompt_tokens + 2 * usage.completion_tokens"), Some(16.0));
        assert_eq!(value("usage.total_tokens * 1.5"), Some(19.0));
        assert_eq!(value("has(usage.prompt_tokens_details) ? 1 : 0"), None);
        assert!("cost=1 +".parse::<Attribute>().is_err());
    }
}
