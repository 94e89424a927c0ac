# shellcheck shell=bash
# What an MPI launcher takes for rsh: runs a line of shell on another node of the pilot.
# shellcheck disable=SC2154 # `coaster_world` comes before this text, and sets reach and array_task

coaster_world
while [[ $1 == -* ]]; do shift; done
host=$1
shift
# The launcher's daemon needs its libraries there too.
printf -v line 'export PATH=%q LD_LIBRARY_PATH=%q; %s' "$PATH" "${LD_LIBRARY_PATH-}" "$*"
case $reach in
qrsh) SGE_TASK_ID=$array_task exec qrsh -inherit -nostdin -noshell "$host" /bin/bash -c "$line" ;;
pbs)
    type -P pbs_tmrsh >/dev/null && exec pbs_tmrsh "$host" /bin/bash -c "$line"
    type -P pbsdsh >/dev/null && exec pbsdsh -h "$host" /bin/bash -c "$line"
    ;;
esac
exec ssh -n -o BatchMode=yes -o ConnectTimeout=20 "$host" "$(printf '/bin/bash -c %q' "$line")"
