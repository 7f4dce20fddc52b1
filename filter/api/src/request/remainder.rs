//! A body that goes on to its endpoint before all of it has been read.
//!
//! An engine acts only on a whole body. So it is not too late to refuse the request at its closing brace, or to add
//! members there, which overwrite the client's.

use super::{
    fields::Fields,
    plan::{Occasion, Plan, Rules, Writer},
};
use crate::{Head, Refusal};

/// A request that has one must go on without its `content-length`.
#[derive(Debug)]
pub struct Remainder {
    /// What the start of the body showed, with the fields of all that has passed.
    plan: Plan,
    /// Whether every endpoint serves every model.
    any_model: bool,
}

impl Remainder {
    /// `plan` was made from the start of a body. `None` if nothing in the rest can matter.
    pub fn new(plan: Plan, any_model: bool) -> Result<Option<Self>, Refusal> {
        if plan.asked_model.is_none() && !any_model {
            return Err(Refusal::too_large());
        }
        Ok((!plan.fields.is_settled()).then_some(Self { plan, any_model }))
    }

    /// For a request that was routed by its headers alone, as the operator has chosen.
    pub fn blind(rules: &Rules, head: &Head, occasion: Occasion) -> Option<Self> {
        let plan = rules.plan(head, &[], Fields::default(), occasion, |_| Ok(Writer::Model(None))).ok()?;
        Some(Self { plan, any_model: true })
    }

    /// The request has been given to this model, which may be a fallback.
    pub fn set_model(&mut self, model: Option<String>) {
        self.plan.model = model;
    }

    /// Sees the next chunk on its way to `endpoint`, and may change it. Gives the final plan once the rest can go on unseen.
    pub fn pass(
        &mut self,
        rules: &Rules,
        head: &Head,
        endpoint: &str,
        chunk: &mut Vec<u8>,
    ) -> Result<Option<Plan>, Refusal> {
        let before = self.plan.fields.bytes_read();
        self.plan.fields.read(chunk);
        if !self.plan.fields.is_settled() {
            return Ok(None);
        }
        let plan = self.plan_again(rules, head, endpoint)?;
        let braces = plan.fields.braces();
        if let Some(at) = braces.closing.and_then(|closing| closing.checked_sub(before)) {
            let text: String =
                plan.members(endpoint).iter().map(|(name, value)| format!(r#","{name}":{value}"#)).collect();
            chunk.splice(at..at, text.bytes().skip(usize::from(!braces.has_members)));
        }
        Ok(Some(plan))
    }

    /// Plans with all the fields, and checks that the endpoint is still the right one.
    fn plan_again(&self, rules: &Rules, head: &Head, endpoint: &str) -> Result<Plan, Refusal> {
        let early = &self.plan;
        let mut whole = rules.plan(head, &[], early.fields.clone(), early.occasion, |key| match early.reference {
            Some(checked) if checked.key == key => Ok(Writer::Model(None)),
            _ => Err(Refusal::too_large()),
        })?;
        if whole.asked_model == early.asked_model {
            whole.model.clone_from(&early.model);
        } else if !self.any_model {
            return Err(Refusal::too_large());
        }
        let late_id = whole.reference.filter(|_| whole.reference != early.reference).and_then(|late| late.id);
        if late_id.is_some_and(|id| !id.was_sent_to(endpoint)) {
            return Err(Refusal::too_large());
        }
        Ok(whole)
    }
}
