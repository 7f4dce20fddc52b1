//! Says in a sentence why a pick came out as it did.
//!
//! A pod wins on the sum of its terms, and is often not the best in any one of them. So a reason names the rival that it
//! compares with.

use usher_picker::{Candidate, Term};

/// A lead in cached tokens that is below this share of the prompt is not worth a mention.
const NOTABLE_SHARE: f64 = 0.05;

/// Why the first of `candidates` beat the others.
pub fn why_first(candidates: &[Candidate], prompt_tokens: u32) -> String {
    let share = |candidate: &Candidate| (f64::from(candidate.cached_tokens) / f64::from(prompt_tokens.max(1))).min(1.0);
    let cached = |candidate| format!("{:.0}% of the prompt is cached there", 100.0 * share(candidate));
    let (best, second) = match candidates {
        [best, second, ..] => (best, second),
        [only] if share(only) >= NOTABLE_SHARE => return cached(only),
        _ => return "no other pod was a candidate".into(),
    };
    if second.cost < best.cost {
        return format!("that pod was due a trial request, or the cheaper {} is ejected or full", second.name);
    }
    let warmest = candidates[1..].iter().rev().max_by_key(|rival| rival.cached_tokens).unwrap_or(second);
    if share(warmest) - share(best) >= NOTABLE_SHARE {
        let name = &warmest.name;
        let percent = 100.0 * share(warmest);
        if warmest.cost < best.cost {
            return format!("{name} has {percent:.0}% of the prompt cached, but is ejected or full");
        }
        return format!("{}, which has {percent:.0}% of the prompt cached", comparison(best, warmest));
    }
    if longest_lead(best, second).is_some_and(Term::favours_cache) && share(best) - share(second) >= NOTABLE_SHARE {
        return cached(best);
    }
    format!("{}, the next best", comparison(best, second))
}

fn comparison(best: &Candidate, rival: &Candidate) -> String {
    format!("{} {}", longest_lead(best, rival).map_or("chance broke the tie with", Term::advantage), rival.name)
}

/// The term of the cost in which `best` is furthest ahead of `rival`.
fn longest_lead(best: &Candidate, rival: &Candidate) -> Option<Term> {
    let leads = best.terms.iter().zip(&rival.terms).map(|(&(term, own), (_, other))| (term, other - own));
    let (term, _) = leads.filter(|&(_, lead)| lead > 0.0).max_by(|a, b| a.1.total_cmp(&b.1))?;
    Some(term)
}
