//! The endpoints that serve one base model are a family. Families differ in speed and in traffic, so each has its own
//! estimates, and an endpoint's peers are those of its family.

use std::sync::Arc;

use foldhash::HashMap;

use crate::{
    endpoint::{EndpointState, FamilyId, ServedModels},
    estimates::PoolEstimates,
};

/// The endpoints of any further models join the first family, as do those that have not said what they serve.
const MAX_FAMILIES: usize = 256;
const MAX_NAMES: usize = 4096;

#[derive(Debug)]
pub(super) struct Families {
    by_name: HashMap<Arc<str>, FamilyId>,
    /// A family outlives its endpoints, so that what was learnt holds after scaling from zero.
    estimates: Vec<PoolEstimates>,
}

impl Default for Families {
    fn default() -> Self {
        Self { by_name: HashMap::default(), estimates: vec![PoolEstimates::default(), PoolEstimates::default()] }
    }
}

impl Families {
    pub fn named(&self, model: &str) -> Option<FamilyId> {
        self.by_name.get(model).copied()
    }

    pub fn get(&self, family: FamilyId) -> &PoolEstimates {
        &self.estimates[family.0]
    }

    pub fn get_mut(&mut self, family: FamilyId) -> &mut PoolEstimates {
        &mut self.estimates[family.0]
    }

    pub fn all_mut(&mut self) -> impl Iterator<Item = &mut PoolEstimates> {
        self.estimates.iter_mut()
    }

    /// The family of an endpoint with these models, which is founded if need be. None if they name no base model.
    pub fn of(&mut self, models: &ServedModels) -> Option<FamilyId> {
        models.bases().next()?;
        let family = models.bases().find_map(|name| self.named(name)).unwrap_or_else(|| {
            if self.by_name.is_empty() || self.estimates.len() == 2 * MAX_FAMILIES {
                return FamilyId::default();
            }
            self.estimates.resize_with(self.estimates.len() + 2, PoolEstimates::default);
            FamilyId(self.estimates.len() - 2)
        });
        for name in models.bases().take(MAX_NAMES - self.by_name.len()) {
            self.by_name.entry(name.clone()).or_insert(family);
        }
        Some(family)
    }

    pub fn count(&mut self, members: &[EndpointState]) {
        self.estimates.iter_mut().for_each(|estimates| estimates.members = 0);
        members.iter().for_each(|member| self.estimates[member.family().0].members += 1);
    }
}
