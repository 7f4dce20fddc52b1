//! sim_server
