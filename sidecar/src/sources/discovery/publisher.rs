//! The one way from a source to its readers.

use std::{collections::HashMap, fmt::Display};

use tokio::sync::watch;

use super::{Listing, Member, roles::Roles};
use crate::base::fault::Fault;

#[derive(Debug)]
pub struct Publisher {
    listing: watch::Sender<Listing>,
    /// The source works, but names nothing.
    vacancy: Fault,
    pub roles: Roles,
}

impl Publisher {
    pub fn new(source: String) -> (Self, watch::Receiver<Listing>) {
        let (listing, receiver) = watch::channel(Listing::default());
        (Self { listing, vacancy: Fault::new("finding endpoints", source), roles: Roles::default() }, receiver)
    }

    pub fn with_roles(self, roles: Roles) -> Self {
        Self { roles, ..self }
    }

    /// Publishes a complete list, in which the earlier of two members keeps an address that they share. `if_empty`
    /// explains a list with no members, unless `problem`, which has been logged already, does.
    pub fn publish(&mut self, mut members: Vec<Member>, problem: Option<String>, if_empty: impl Display) {
        exclude_duplicates(&mut members);
        members.sort_by(|a, b| (&a.name, a.address).cmp(&(&b.name, b.address)));
        let vacancy = (members.is_empty() && problem.is_none()).then(|| if_empty.to_string());
        match &vacancy {
            Some(cause) => self.vacancy.fail(cause),
            None if members.is_empty() => {}
            None => self.vacancy.clear(),
        }
        let listing = Listing { members: Some(members), problem: problem.or(vacancy) };
        self.listing.send_if_modified(|current| std::mem::replace(current, listing) != *current);
    }

    /// Says why there is no new list. The last one, if any, stands.
    pub fn stall(&self, problem: Option<String>) {
        if problem.is_some() {
            self.listing
                .send_if_modified(|current| std::mem::replace(&mut current.problem, problem) != current.problem);
        }
    }
}

pub(super) fn exclude_duplicates(members: &mut [Member]) {
    let mut owners = HashMap::new();
    for member in members {
        let Some(address) = member.eligible() else { continue };
        if let Some(owner) = owners.get(&address) {
            member.excluded = Some(format!("it has the same address as {owner}"));
        } else {
            owners.insert(address, member.name.clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn member(name: &str, excluded: Option<&str>) -> Member {
        let address = "10.0.0.1:80".parse().ok();
        Member { name: name.into(), address, excluded: excluded.map(Into::into), ..Member::default() }
    }

    #[test]
    fn an_address_belongs_to_its_first_eligible_member() {
        let (mut publisher, listing) = Publisher::new("test".into());
        publisher.publish(vec![member("c", Some("not ready")), member("b", None), member("a", None)], None, "");
        let expected =
            [member("a", Some("it has the same address as b")), member("b", None), member("c", Some("not ready"))];
        assert_eq!(listing.borrow().members.as_deref(), Some(&expected[..]));
    }

    #[test]
    fn an_equal_list_wakes_nobody_and_a_stall_keeps_the_last() {
        let (mut publisher, mut listing) = Publisher::new("test".into());
        publisher.publish(vec![member("a", None)], None, "");
        listing.mark_unchanged();
        publisher.publish(vec![member("a", None)], None, "");
        assert!(!listing.has_changed().unwrap());
        publisher.stall(Some("down".into()));
        assert_eq!(*listing.borrow(), Listing { members: Some(vec![member("a", None)]), problem: Some("down".into()) });
    }
}
