//! What happens to a request before the picker sees it.
