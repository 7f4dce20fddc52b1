//! Says in a few words why a pick came out as it did.

use usher_picker::{Candidate, Term};

/// A lead in cached tokens that is below this share of the prompt is not worth a mention.
const NOTABLE_SHARE: f64 = 0.05;

/// Why the first of `candidates` beat the others.
pub fn why_first(candidates: &[Candidate], prompt_tokens: u32) -> String {
    let [best, second, ..] = candidates else { return "the only pod that can serve it".into() };
    let share = |candidate: &Candidate| (f64::from(candidate.cached_tokens) / f64::from(prompt_tokens.max(1))).min(1.0);
    let warmest = candidates[1..].iter().rev().max_by_key(|rival| rival.cached_tokens).unwrap_or(second);
    if share(warmest) - share(best) >= NOTABLE_SHARE {
        let (name, percent) = (&warmest.name, 100.0 * share(warmest));
        return format!("{}, though {name} has {percent:.0}% cached", advantage(best, warmest).merit());
    }
    match advantage(best, second) {
        term if term.favours_cache() && share(best) - share(second) >= NOTABLE_SHARE => {
            format!("{:.0}% of the prompt is cached there", 100.0 * share(best))
        }
        term => term.merit().into(),
    }
}

/// The term of the cost in which `best` is furthest ahead of `rival`. With no lead in any, a hash decided.
fn advantage(best: &Candidate, rival: &Candidate) -> Term {
    let leads = best.terms.iter().zip(&rival.terms).map(|(&(name, own), (_, other))| (name, other - own));
    let longest = leads.filter(|&(_, lead)| lead > 0.0).max_by(|a, b| a.1.total_cmp(&b.1));
    longest.and_then(|(name, _)| Term::from_name(name)).unwrap_or(Term::Rendezvous)
}
