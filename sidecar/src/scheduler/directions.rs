//! Pins a request to its rank, and gives it the tag by which the engine's events will name it.

use usher_picker::{
    Directions, Prompt,
    intake::{RANK_HEADER, SESSION_HEADER},
    kv::{Tag, Tagging},
};
use usher_wire::{Edit, Route, Steps};

/// `opening` is where the body's JSON object opens, if the body may be edited.
pub fn follow(directions: Directions, prompt: &Prompt, opening: Option<usize>, route: &mut Route, steps: &mut Steps) {
    directions.rank.into_iter().for_each(|rank| steps.set_header(RANK_HEADER, rank));
    let Some((tagging, tag)) = directions.tagging.and_then(|tagging| Some((tagging, Tag::of(prompt)?))) else { return };
    match (tagging, opening, &mut route.edit) {
        (Tagging::Header, ..) => steps.set_header(SESSION_HEADER, tag),
        (Tagging::Body, None, _) => {}
        // The edit is that of the model's name, which another member may follow.
        (Tagging::Body, Some(_), Some(edit)) => edit.text += &format!(r#","session_id":"{tag}""#),
        (Tagging::Body, Some(start), edit) => {
            *edit = Some(Edit { start, end: start + 1, text: format!(r#"{{"session_id":"{tag}","#) });
        }
    }
}
