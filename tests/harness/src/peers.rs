//! Other routers.
