# Shared by the scripts beside it. Leaves the shell at the top of the checkout.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
venv=$PWD/.venv
export PATH=$venv/bin:$PATH:/usr/sbin:/sbin

have() { command -v "$1" >/dev/null; }

as_root() {
    if [ "$(id -u)" = 0 ]; then
        "$@"
    elif have sudo; then
        sudo env PATH="$PATH" ${CI:+CI="$CI"} ${CONDOR_LAB:+CONDOR_LAB="$CONDOR_LAB"} "$@"
    else
        echo "This needs root, and there is no sudo: $*" >&2
        return 1
    fi
}

# Steps run side by side, each with a log that is shown only if it fails.
declare -A running=()

begin() {
    local name=$1
    shift
    mkdir -p build/log
    (
        SECONDS=0
        "$@" >"build/log/$name.log" 2>&1 </dev/null
        echo "$name: done in $SECONDS s" >&2
    ) &
    running[$name]=$!
}

finish() {
    local name status=0
    for name in "${!running[@]}"; do
        if ! wait "${running[$name]}"; then
            tail -n 60 "build/log/$name.log" >&2
            echo "$name: failed; see build/log/$name.log" >&2
            status=1
        fi
    done
    running=()
    return $status
}
