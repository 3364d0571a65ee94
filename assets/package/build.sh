#!/bin/sh
# Builds a static binary and its .deb into target/dist, for x86_64 and aarch64 or for those that are
# named. static.sh says what it needs.
set -eu
umask 022
cd "$(dirname "$0")/../.."
[ $# -gt 0 ] || set -- x86_64 aarch64
# This machine's binary writes the manual and the completions.
assets/package/static.sh "$(uname -m)" "$@"
native=target/dist/kptitop-$(uname -m)
version=$($native --version | cut -d' ' -f2)
for pair in x86_64:amd64 aarch64:arm64; do
    case " $* " in *" ${pair%:*} "*) ;; *) continue ;; esac
    root=target/deb-${pair#*:}
    share=$root/usr/share
    rm -rf "$root"
    mkdir -p "$root/DEBIAN" "$share/man/man1" "$share/bash-completion/completions" \
        "$share/zsh/vendor-completions" "$share/fish/vendor_completions.d"
    install -D "target/dist/kptitop-${pair%:*}" "$root/usr/bin/kptitop"
    install -D -m644 -t "$root/lib/systemd/system" assets/kptitop.service
    install -D -m644 -t "$share/kptitop" assets/alerts.yml assets/dashboard.json assets/old-kernel.conf
    install -D -m644 -t "$share/doc/kptitop" README.md
    install -D -m644 -t "$share/doc/kptitop/docs" docs/*.md
    install -m644 LICENSE "$share/doc/kptitop/copyright"
    $native man | gzip -9n >"$share/man/man1/kptitop.1.gz"
    $native completions bash >"$share/bash-completion/completions/kptitop"
    $native completions zsh >"$share/zsh/vendor-completions/_kptitop"
    $native completions fish >"$share/fish/vendor_completions.d/kptitop.fish"
    cat >"$root/DEBIAN/control" <<CONTROL
Package: kptitop
Version: $version
Architecture: ${pair#*:}
Maintainer: The kptitop authors <kptitop@example.invalid>
Installed-Size: $(du -sk "$root" | cut -f1)
Section: admin
Priority: optional
Description: top-like monitor of what KPTI costs
 Shows what the Meltdown fix costs on a live host, which processes and syscalls
 pay it, and what would help. The exporter's systemd unit is not enabled.
CONTROL
    dpkg-deb --root-owner-group -Zgzip --build "$root" "target/dist/kptitop_${version}_${pair#*:}.deb"
done
