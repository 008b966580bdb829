#!/bin/sh
# Runs a command as the daemon's user and with its settings, so that no file in the store is owned by root.
[ "$(id -u)" = 0 ] || { echo "ivrasv: this command manages the service. Run it as root." >&2; exit 1; }
export HOME=/var/lib/ivrasv IVRASV_CONFIG=/etc/ivrasv/ivrasv.toml
exec setpriv --reuid ivrasv --regid ivrasv --init-groups /opt/ivrasv/bin/ivrasv "$@"
