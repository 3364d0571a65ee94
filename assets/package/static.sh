#!/bin/sh
# Builds target/dist/kptitop-ARCH, a static binary, for each of x86_64 and aarch64 that is named.
# Another architecture needs Debian's gcc-ARCH-linux-gnu and Rust's standard library for it:
# `rustup target add ARCH-unknown-linux-gnu`, or a toolchain that has it, named in CROSS_RUSTC.
set -eu
cd "$(dirname "$0")/../.."
mkdir -p target/dist
for arch in "$@"; do
    target=$arch-unknown-linux-gnu
    rustc=rustc
    [ "$arch" = "$(uname -m)" ] || rustc=${CROSS_RUSTC:-rustc}
    # The remapping keeps the builder's home out of panic messages.
    env RUSTC="$rustc" "CC_${arch}_unknown_linux_gnu=$arch-linux-gnu-gcc" \
        RUSTFLAGS="-C target-feature=+crt-static -C linker=$arch-linux-gnu-gcc --remap-path-prefix=$HOME=~" \
        cargo build --release --locked --target "$target" --target-dir "target/static-$arch"
    install "target/static-$arch/$target/release/kptitop" "target/dist/kptitop-$arch"
done
