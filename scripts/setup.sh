# Builds .venv from the pinned versions. Sourced by the other scripts: `setup` or `setup dev`.

system_packages_command() {
    if command -v apt-get >/dev/null; then
        echo "${1}apt-get update && ${1}apt-get install -y build-essential python3-dev python3-venv pkg-config libcairo2-dev libpango1.0-dev"
    elif command -v dnf >/dev/null; then
        echo "${1}dnf install -y gcc python3-devel pkgconf-pkg-config cairo-devel pango-devel"
    elif command -v brew >/dev/null; then
        echo "brew install cairo pango pkg-config"
    fi
}

can_build_manim() {
    command -v cc >/dev/null && pkg-config --exists cairo pangocairo 2>/dev/null &&
        "$1" -c 'import ensurepip, os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")' 2>/dev/null
}

# pycairo and ManimPango have no Linux wheels, so pip compiles them.
install_headers() {
    can_build_manim "$1" && return
    local sudo="" install
    [ "$(id -u)" = 0 ] || sudo="sudo "
    install=$(system_packages_command "$sudo")
    if [ -z "$install" ]; then
        echo "Manim needs a C compiler, pkg-config, and the headers of Cairo, Pango and Python. Install them, then run this again." >&2
        exit 2
    fi
    if [[ $install == sudo* ]] && ! sudo -n true 2>/dev/null; then
        printf 'Manim needs the Cairo and Pango headers. Run this, then try again:\n\n    %s\n' "$install" >&2
        exit 2
    fi
    echo "Installing the Cairo and Pango headers: $install" >&2
    if ! DEBIAN_FRONTEND=noninteractive "$BASH" -c "$install" >&2 || ! can_build_manim "$1"; then
        printf 'The headers of Cairo, Pango or %s are still missing after:\n\n    %s\n' "$1" "$install" >&2
        exit 2
    fi
}

find_python() {
    local candidate
    for candidate in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11}; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "tracereel needs Python 3.11 or later. Install it, or name it in PYTHON." >&2
    exit 2
}

setup() {
    local extras=${1:-} stamp=.venv/.installed-${1:-base} wanted python
    # The folder is part of the stamp because a virtual environment does not survive a move.
    wanted=$({ pwd -P; cat pyproject.toml constraints.txt; } | cksum)
    if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ] || ! .venv/bin/python -c '' 2>/dev/null; then
        python=$(find_python) || exit
        install_headers "$python"
        echo "Setting up .venv; the first time takes a few minutes." >&2
        .venv/bin/pip --version 2>/dev/null | grep -qF "$(pwd -P)/.venv" || "$python" -m venv --clear .venv
        .venv/bin/python -m pip install --quiet --constraint constraints.txt --editable ".${extras:+[$extras]}"
        echo "$wanted" | tee .venv/.installed-base >"$stamp"
    fi
    export PATH="$PWD/.venv/bin:$PATH"
}
