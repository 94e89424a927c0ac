# shellcheck shell=bash
# COASTER_MPIRUN: starts its arguments as the ranks of one MPI task.
#
# `coaster_plan` prints the commands that do so. It runs in a subshell, so that its variables cannot
# replace the user's. The worker puts `coaster_world` before this text, which sets these:
# shellcheck disable=SC2154 # hosts, counts, cores, gpus, folder, mark, site_mpi, reach

coaster_plan() (
    set +eu
    unset IFS
    coaster_world
    ranks=0 most=0 slots=()
    for i in "${!hosts[@]}"; do
        ((ranks += counts[i], most = counts[i] > most ? counts[i] : most))
        slots+=("${hosts[i]}:${counts[i]}")
    done
    # This node alone needs nothing of the scheduler. A step of `coaster slurm` may be on another.
    [[ ${#hosts[@]} != 1 || $COASTER_ELSEWHERE ]] || slots=("localhost:$ranks") reach=none

    say() { printf '%q ' "$@" && echo; }
    start() { printf '%q ' exec "$@" && echo '"$@"'; }
    commas() { local IFS=, && echo "$*"; }
    refuse() { echo "coaster: $*" >&2 && echo 'exit 126' && exit; }

    # Sets `linked` to the MPI that the program was built with, and `library` to its file.
    inspect_program() {
        linked='' library=''
        for word in "${@:1:16}"; do
            program=$(type -P -- "$word") || continue
            libraries=$(ldd "$program" 2>/dev/null)
            case $libraries in
            *libopen-pal.so*) linked=openmpi ;;
            *libmpi_cray* | *libmpi_gnu* | *libmpi_intel* | *libmpi_nvidia*) linked=cray ;;
            *libmpich.so* | *libmpi.so.12*) linked=mpich ;;
            *) continue ;;
            esac
            [[ $libraries =~ libmpi(ch)?\.so[.0-9]*\ =\>\ (/[^$'\n']*)\ \( ]] && library=${BASH_REMATCH[2]}
            return
        done
    }

    kind_of() {
        case $("$1" --version 2>&1 </dev/null) in
        *'Open MPI'* | *OpenRTE*) echo openmpi ;;
        *HYDRA* | *'Intel(R) MPI'*) echo mpich ;;
        esac
    }

    # The one that was installed with the library comes first, and then Debian's names.
    launcher_of() {
        for name in ${library:+"${library%/*}/../bin/mpiexec"} mpiexec mpirun "mpiexec.$1"; do
            while read -r path; do
                [ "$(kind_of "$path")" = "$1" ] && echo "$path" && return
            done < <(type -aP "$name")
        done
        return 1
    }

    # Under the other's launcher, each rank would be a world of its own, and succeed. These make
    # the wrong library fail instead, where a script hides it from `inspect_program`. A name that
    # begins with two dots is sent to no name server.
    admit_only() {
        case $1 in
        openmpi) say export PMI_PORT=..set-COASTER_MPI-to-mpich:1 ;;
        mpich) say export OMPI_MCA_pml=set-COASTER_MPI-to-openmpi ;;
        esac
    }

    # A step that counted its CPUs or memory could wait for those of the pilot's other steps.
    overlap_steps() {
        say unset SLURM_CPUS_PER_TASK SRUN_CPUS_PER_TASK SLURM_MEM_PER_CPU SLURM_MEM_PER_GPU
        say export SLURM_OVERLAP=1 SLURM_MEM_PER_NODE=0 SLURM_CPU_BIND=none SLURM_EXPORT_ENV=ALL
        # Slurm names each node's own.
        ((gpus == 0)) || say unset CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES GPU_DEVICE_ORDINAL
    }

    by_srun() {
        [ "$SLURM_JOB_ID" ] || refuse 'srun cannot start the ranks, since this is no Slurm job'
        options=(--nodes="${#hosts[@]}" --ntasks="$ranks" --kill-on-bad-exit=1)
        if ((most * ${#hosts[@]} == ranks)); then
            options+=(--nodelist="$(commas "${hosts[@]}")" --ntasks-per-node="$most")
        else
            options=(--ntasks="$ranks" --kill-on-bad-exit=1 --distribution=arbitrary --nodelist="$folder/nodes")
            say unset SLURM_NNODES SLURM_JOB_NUM_NODES
        fi
        if [ -z "$SLURM_MPI_TYPE" ]; then
            kind=${linked:-$(kind_of mpiexec)}
            case $kind in
            openmpi) options+=(--mpi=pmix) ;;
            mpich) options+=(--mpi=pmi2) ;;
            esac
            admit_only "$kind"
        fi
        overlap_steps
        start srun "${options[@]}"
    }

    by_openmpi() {
        options=(-n "$ranks" --host "$(commas "${slots[@]}")" --bind-to none)
        # It would count the machine's cores, and the site may allow more.
        options+=(--map-by slot:OVERSUBSCRIBE)
        # Version 5 has other names for what version 4 has.
        parameter() { say export "OMPI_MCA_${1/ssh/rsh}=$2" "PRTE_MCA_$1=$2"; }
        if [ "$reach" = srun ]; then
            overlap_steps
        else
            parameter ras ^slurm,tm,pbs,gridengine,lsf
            parameter plm ^slurm,tm,lsf
            parameter plm_ssh_agent "$folder/reach"
            parameter plm_ssh_disable_qrsh 1
            parameter plm_ssh_no_tree_spawn 1
        fi
        if [[ $reach != srun && $reach != none ]]; then
            for name in $(compgen -e) COASTER_WORLD; do
                [[ $name =~ ^(_|HOSTNAME|OLDPWD|PWD|SHLVL|TMPDIR)$ ]] || options+=(-x "$name")
            done
        fi
        start "$1" "${options[@]}"
    }

    by_mpich() {
        case $reach in
        none) options=(-launcher fork) ;;
        srun) options=(-launcher slurm) && overlap_steps ;;
        *) options=(-launcher rsh -launcher-exec "$folder/reach") ;;
        esac
        start "$1" "${options[@]}" -hosts "$(commas "${slots[@]}")" -n "$ranks"
    }

    by_template() {
        template=$1
        fill() {
            printf -v value %q "$2"
            # After a dollar sign, it is the user's variable.
            template=${template//"\${$1}"/"\${$1-}"}
            template=${template//"{$1}"/"$value"}
        }
        fill ranks "$ranks"
        fill nodes "${#hosts[@]}"
        fill ranks_per_node "$most"
        fill cores "$cores"
        fill hosts "$(commas "${hosts[@]}")"
        fill nodefile "$folder/nodes"
        echo "$template \"\$@\""
    }

    (($#)) || refuse 'COASTER_MPIRUN needs a program to start'
    say export COASTER_WORLD="$mark"
    say export -n HOSTNAME
    wanted=${COASTER_MPI:-$site_mpi}
    [[ $wanted != *[\ /]* ]] || { by_template "$wanted" && exit; }
    inspect_program "$@"
    wanted=${wanted,,}
    chosen=${wanted:-${linked:-$(kind_of mpiexec)}}
    case $chosen in
    openmpi | mpich)
        [ "${linked:-$chosen}" = "$chosen" ] ||
            refuse "$program was built with $linked, and the launcher is $chosen; set COASTER_MPI=$linked"
        if launcher=$(launcher_of "$chosen"); then
            admit_only "$chosen"
            if [ "$chosen" = mpich ]; then by_mpich "$launcher"; else by_openmpi "$launcher"; fi
        elif [[ -z $wanted && $SLURM_JOB_ID ]]; then
            by_srun
        else
            refuse "the mpiexec of $chosen is not on PATH; load it in the site's \`setup\`"
        fi
        ;;
    srun) by_srun ;;
    '' | cray)
        [ "$SLURM_JOB_ID" ] ||
            refuse "found neither Open MPI nor MPICH; load one in the site's \`setup\`, or set its \`mpi\`"
        by_srun
        ;;
    *) refuse "COASTER_MPI is \`$wanted\`; give srun, openmpi, mpich or a template" ;;
    esac
)

eval "$(coaster_plan "$@" || echo 'exit 126')"
