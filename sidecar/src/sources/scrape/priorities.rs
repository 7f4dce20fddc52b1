//! Whether SGLang schedules by the `priority` of a request's body. Otherwise it may refuse a request that has one.

use serde_json::Value;
use usher_picker::PriorityOrder;

/// From the page at `/server_info`.
pub fn order(page: &[u8]) -> Option<PriorityOrder> {
    let page: Value = serde_json::from_slice(page).ok()?;
    let is_low_first = page["schedule_low_priority_values_first"] == true;
    (page["enable_priority_scheduling"] == true).then_some(if is_low_first {
        PriorityOrder::LowFirst
    } else {
        PriorityOrder::HighFirst
    })
}
