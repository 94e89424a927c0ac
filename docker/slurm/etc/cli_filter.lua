-- The setting `banner`: a greeting on both streams, with numbers that are no job's id.
function slurm_cli_pre_submit(options, offset)
    if options["type"] == "sbatch" then
        io.stdout:write("-----------------------------------\n",
            "  Welcome to the Example 2 cluster\n",
            "-----------------------------------\n",
            "--> Checking your allocation (4711)...OK\n")
        io.stdout:flush()
        slurm.log_info("Maintenance starts in 12 days. Report any error to the help desk.")
    end
    return slurm.SUCCESS
end

function slurm_cli_setup_defaults(options, early)
    return slurm.SUCCESS
end

function slurm_cli_post_submit(offset, job, step)
    return slurm.SUCCESS
end
