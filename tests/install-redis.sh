#!/bin/sh
# Installs redis-server on the Makefile's PATH, unless it is already there.
set -eu

has_command() { command -v "$1" >/dev/null; }

if has_command redis-server; then
    exit 0
elif has_command apt-get && [ "$(id -u)" = 0 ]; then
    apt-get update -qq && apt-get install -y -qq redis-server
elif has_command brew; then
    brew install redis
elif conda=$(command -v micromamba || command -v mamba || command -v conda); then
    "$conda" create --yes --quiet --prefix "$PWD/.tools" --override-channels --channel conda-forge redis-server
elif has_command apt-get && has_command sudo; then
    sudo apt-get update -qq && sudo apt-get install -y -qq redis-server
else
    echo "The tests need redis-server. Install it, or one of apt, Homebrew and conda." >&2
    exit 1
fi
