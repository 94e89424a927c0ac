ARG BASE=debian:bookworm-slim
FROM $BASE

# Debian has no PBS. The scheduler is /usr/local/bin/lrm-mock, which is added at the start.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends procps tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 --shell /bin/bash alice \
    && for name in qsub qstat qselect qdel pbsnodes; do \
        ln -s "/home/alice/.pbs/bin/$name" /usr/local/bin/; done

COPY bin/ /usr/local/bin/

# By this a conformance report knows that it is of a mock.
ENV LRM_MOCK_DIR=/home/alice/.pbs

# tini reaps the orphans that jobs leave; as zombies they would look like leaked processes.
ENTRYPOINT ["tini", "--", "cluster-start"]
