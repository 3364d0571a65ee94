//! shop.c's habits, in Rust.

use std::fs::File;
use std::io::Write;

#[inline(never)]
fn check_prices() {
    assert!(std::fs::metadata("/nonexistent/shop/prices.conf").is_err());
}

#[inline(never)]
fn log_sale(log: &mut File) {
    log.write_all(b"sold=apple").unwrap();
}

fn main() {
    let mut log = File::create("/dev/null").unwrap();
    println!("ready");
    loop {
        check_prices();
        log_sale(&mut log);
    }
}
