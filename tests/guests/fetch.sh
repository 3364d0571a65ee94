#!/bin/sh
# Unpacks Debian's cloud kernels and busybox for the guests into target/guests. Nothing is installed:
# apt runs on a private state folder, so this needs no root.
set -eu
cd "$(dirname "$0")/../.."
guests=$PWD/target/guests

unpack() { # ARCH PACKAGE FOLDER PATH_IN_PACKAGE NAME
    [ -e "$guests/$3/$5" ] && return
    state=$guests/apt-$1
    options="-qq -o APT::Architecture=$1 -o APT::Architectures=$1 -o APT::Sandbox::User=$(id -un)
        -o Dir::State=$state -o Dir::State::status=$state/status -o Dir::Cache=$state"
    mkdir -p "$state/lists/partial" "$guests/$3"
    if [ ! -e "$state/status" ]; then
        touch "$state/status"
        apt-get $options update || { rm "$state/status"; exit 1; }
    fi
    # A kernel's meta package depends on the current image.
    real=$(apt-cache $options -q=0 depends "$2" | sed -n 's/ *Depends: \(linux-image-.*\)/\1/p' | head -1)
    [ "$1 $2" = "${downloaded:-}" ] || (cd "$state" && rm -f ./*.deb && apt-get $options download "${real:-$2}")
    downloaded="$1 $2"
    dpkg-deb --fsys-tarfile "$state"/*.deb | tar -xO --wildcards "$4" >"$guests/$3/$5.part"
    chmod +x "$guests/$3/$5.part"
    mv "$guests/$3/$5.part" "$guests/$3/$5"
}

# Modules load only into their own build of the kernel, so they are fetched with it.
[ -e "$guests/x86_64/kvm-amd-6.1.ko" ] || rm -f "$guests"/x86_64/*-6.1 "$guests"/x86_64/*-6.1.ko
unpack amd64 linux-image-cloud-amd64 x86_64 './boot/vmlinuz-*' linux-6.1
for module in irqbypass kvm kvm-amd; do
    unpack amd64 linux-image-cloud-amd64 x86_64 "*/$module.ko" $module-6.1.ko
done
unpack amd64 linux-image-6.12-cloud-amd64 x86_64 './boot/vmlinuz-*' linux-6.12
unpack amd64 busybox-static x86_64 '*bin/busybox' busybox
unpack arm64 linux-image-cloud-arm64 aarch64 './boot/vmlinuz-*' linux-6.1
unpack arm64 busybox-static aarch64 '*bin/busybox' busybox
