#!/bin/sh
# Compiles both probes into assets/, or into the folder given. Needs clang.
set -eu
here=$(dirname "$0")
for probe in probe stacks; do
    # Version 1 of the instruction set is the one that every kernel since 4.17 verifies.
    clang -target bpfel -mcpu=v1 -O2 -Wall -Werror -fno-ident -fno-addrsig \
        -c "$here/$probe.bpf.c" -o "${1:-$here}/$probe.bpf.o"
done
