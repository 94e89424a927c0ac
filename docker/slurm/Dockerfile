ARG BASE=debian:bookworm-slim
FROM $BASE

# One image serves every role, so all hosts share the key that munge makes on installation.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        -o Dpkg::Options::=--force-unsafe-io \
        gzip libpmix2 mariadb-client-core mariadb-server-core munge openssh-server procps python3 \
        slurm-client slurm-wlm-mysql-plugin slurmctld slurmd slurmdbd tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 --shell /bin/bash alice

# Slurm 22.05 loads PMIx by the name that only its large development package provides.
RUN cd /usr/lib/*/pmix2/lib && ln -s libpmix.so.2 libpmix.so

ARG WITH_MPI=
COPY mpi/ /usr/local/src/mpi/
RUN [ -z "$WITH_MPI" ] || /usr/local/src/mpi/install

COPY etc/ /etc/slurm/
COPY bin/ /usr/local/bin/
RUN cluster-configure && cluster-database make

# tini reaps the orphans that jobs leave; as zombies they would look like leaked processes.
ENTRYPOINT ["tini", "--", "cluster-start"]
