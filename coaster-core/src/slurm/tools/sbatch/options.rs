//! The options of `sbatch`. The command line goes before variables, and those before directives.

use crate::slurm::failure::{Failure, Result};
use crate::slurm::syntax::options::{Options, Syntax};
use crate::slurm::syntax::script::{directives, words};

pub(super) const SYNTAX: Syntax = Syntax {
    tool: "sbatch",
    honoured: "array/a= begin/b= chdir|workdir/D= comment= cpus-per-gpu= cpus-per-task/c= \
        dependency/d= error/e= exclusive? export= gpus/G= gpus-per-node= gpus-per-task= gres= \
        hold/H ignore-pbs input/i= job-name/J= kill-on-invalid-dep= mem= mem-per-cpu= mem-per-gpu= \
        mincpus= nice? no-requeue nodes/N= ntasks/n= ntasks-per-gpu= \
        ntasks-per-node|tasks-per-node= open-mode= output/o= parsable quiet/Q requeue signal= \
        test-only time/t= time-min= wait/W wrap=",
    ignored: "account/A= acctg-freq= batch= cluster-constraint= clusters|cluster/M= constraint/C= \
        contiguous core-spec/S= cores-per-socket= cpu-freq= delay-boot= distribution/m= exclude/x= \
        extra= extra-node-info/B= get-user-env? gpu-bind= gpu-freq= gres-flags= hint= mail-type= \
        mail-user= mcs-label= mem-bind|mem_bind= network= no-kill/k? ntasks-per-core= \
        ntasks-per-socket= oom-kill-step? oversubscribe/s partition/p= power= prefer= priority= \
        profile= propagate? qos/q= reservation= resv-ports? segment= share sockets-per-node= \
        spread-job stepmgr switches= thread-spec= threads-per-core= tmp= tres-bind= use-min-nodes \
        verbose/v wait-all-nodes= wckey=",
    refused: "bb= bbf= container= container-id= deadline= export-file= gid= gpus-per-socket= \
        licenses/L= nodefile/F= nodelist/w= overcommit/O reboot tres-per-task= uid=",
};

const VARIABLES: &str = "account array:SBATCH_ARRAY_INX clusters clusters:SLURM_CLUSTERS constraint \
    container cpus-per-gpu error exclusive export gpus gpus-per-node gpus-per-task gres ignore-pbs \
    input job-name mem:SBATCH_MEM_PER_NODE mem-per-cpu mem-per-gpu no-requeue open-mode output \
    overcommit partition qos requeue reservation signal time:SBATCH_TIMELIMIT wait";

/// Of each list, only one source's count.
const RIVALS: &[&[&str]] = &[&["requeue", "no-requeue"], &["clusters"]];
const MEMORY: &[&str] = &["mem", "mem-per-cpu", "mem-per-gpu"];

pub(super) fn merge(given: Options, script: &[u8]) -> Result<Options> {
    let mut all = Vec::new();
    for (number, line) in directives(script, "#SBATCH").filter(|_| !given.has("wrap")) {
        let unmatched =
            || Failure::error(format_args!("Unmatched quote in line {number} of the batch script"));
        let words = words(line).ok_or_else(unmatched)?;
        all.extend(words.into_iter().map(|word| (number, word)));
    }
    // A value may be on the line after its option, so the line at fault is found afterwards.
    let parse = |count: usize| SYNTAX.parse(all[..count].iter().map(|(_, word)| word.clone()));
    let of_script = parse(all.len()).map_err(|failure| {
        let culprit = (1..=all.len()).find(|&count| parse(count).is_err_and(|it| it == failure));
        let line = culprit.map_or(0, |count| all[count - 1].0);
        failure.then(Failure::error(format_args!("that is in line {line} of the batch script")))
    })?;
    match of_script.words.first() {
        Some(word) if word == "hetjob" || word == "packjob" => {
            return Err(Failure::unsupported("a heterogeneous job"));
        }
        Some(word) => {
            let what = format_args!("Invalid directive found in batch script: {}", word.display());
            return Err(Failure::error(what).with_code(255));
        }
        None => {}
    }
    // A variable gives way to any other way of asking for memory, and a directive does not.
    let mut of_variables = SYNTAX.of_variables("SBATCH_", VARIABLES)?;
    for name in MEMORY.iter().filter(|name| given.has(name) || of_script.has(name)) {
        of_variables.forget(|other| other != *name && MEMORY.contains(&other));
    }
    let options = of_script.under(of_variables, RIVALS).under(given, RIVALS);
    // Slurm translates these. A script that has its own directives too was written for both.
    let foreign =
        ["#PBS", "#BSUB"].into_iter().find(|marker| directives(script, marker).next().is_some());
    match foreign.filter(|_| all.is_empty() && !options.has("ignore-pbs") && !options.has("wrap")) {
        Some(marker) => Err(Failure::unsupported(format_args!("a {marker} directive"))
            .then(Failure::error("write #SBATCH lines, or give --ignore-pbs"))),
        None => Ok(options),
    }
}
