# shellcheck shell=bash
# Stays on a node after its pilot, unless the scheduler ends it, and writes down what else has.
# $1 is a folder that the suite reads, $2 marks the pilot's processes, and $3 is its own lifetime.
cd "$1" || exit
# NFS shows a line to others once the file is closed.
tell() { echo "$@" >>"node.$PROBE_PILOT.$PROBE_NODE"; }
pids() { grep -lszx "PROBE_OWNER=$1" /proc/[0-9]*/environ | cut -d / -f 3; }
# To list the folder makes NFS look again.
until ls "$1" >/dev/null && [ -e over ]; do
    [[ -d $1 && $SECONDS -lt $3 ]] || exit
    tell here
    sleep 1
done
for _ in {1..10}; do
    [ "$(pids "$2")" ] || break
    tell here
    sleep 1
done
for pid in $(pids "$2"); do
    tell "fact $PROBE_PILOT $PROBE_NODE left $(tr '\0\n' '  ' <"/proc/$pid/cmdline")"
    kill -9 "$pid"
done
tell "fact $PROBE_PILOT $PROBE_NODE looked"
