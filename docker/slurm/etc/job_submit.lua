-- The setting `account-filter`: a refusal in the site's own words.
function slurm_job_submit(job, partitions, uid)
    if job.account == nil then
        slurm.log_user("Please say which allocation pays for this job, with -A.")
        return slurm.ERROR
    end
    return slurm.SUCCESS
end

function slurm_job_modify(job, record, partitions, uid)
    return slurm.SUCCESS
end
