ARG BASE=debian:bookworm-slim
FROM $BASE

# One image serves every role, so all hosts share the key that munge makes on installation.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        munge openssh-server procps slurm-client slurmctld slurmd tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 --shell /bin/bash alice

COPY etc/ /etc/slurm/
COPY bin/ /usr/local/bin/

# tini reaps the orphans that jobs leave; as zombies they would look like leaked processes.
ENTRYPOINT ["tini", "--", "cluster-start"]
