//! The deadline of a search.

use std::time::Instant;

pub(crate) fn has_expired(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|deadline| Instant::now() >= deadline)
}
