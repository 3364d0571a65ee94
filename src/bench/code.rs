//! A stand-in for what a program does between two syscalls: a little of many kinds of work.

use std::hint::black_box;

/// Parses a request, changes it and formats the answer, which runs once through code on many pages.
pub fn handle_a_request() {
    let mut request: serde_json::Value =
        serde_json::from_str(black_box(r#"{"key":"user:42","ttl":1.5}"#)).unwrap_or_default();
    request["key"] = request["key"]
        .as_str()
        .unwrap_or_default()
        .to_uppercase()
        .into();
    black_box(format!("{:>8} {request}", black_box(200)));
}
