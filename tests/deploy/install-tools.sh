#!/bin/sh
# Installs the tools of the deployment tests: Chromium system-wide, and the rest in the directory $1.
set -eu

has_command() { command -v "$1" >/dev/null; }

if ! has_command apt-get || ! conda=$(command -v micromamba || command -v mamba || command -v conda); then
    echo "The deployment tests need apt-get, and one of micromamba, mamba or conda." >&2
    exit 1
fi
sudo=$([ "$(id -u)" = 0 ] || echo sudo)

if [ ! -e "$1/installed" ] || [ -n "$(find "$0" -newer "$1/installed")" ]; then
    rm -rf "$1"
    # The Dockerfile replay uses this Python instead of the base image's.
    "$conda" create --yes --quiet --prefix "$1" --override-channels --channel conda-forge \
        bubblewrap docker-compose etcd kubernetes-client kubernetes-server minio-server python=3.14 redis-server=8.8

    # Extract only, because installing would start a server. Some Debian releases package promtool separately.
    $sudo apt-get update -qq
    mkdir "$1/debian"
    (cd "$1/debian" && apt-get download -qq prometheus $(apt-cache pkgnames promtool))
    for package in "$1"/debian/*.deb; do dpkg-deb --extract "$package" "$1/debian"; done
    mv "$1/debian/usr/bin/prometheus" "$1/debian/usr/bin/promtool" "$1/bin"
    rm -r "$1/debian"
    touch "$1/installed"
fi

if ! has_command chromium; then
    $sudo apt-get update -qq
    $sudo apt-get install -y -qq --no-install-recommends chromium fonts-inter >/dev/null
fi
