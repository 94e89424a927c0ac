ARG BASE=debian:trixie-slim
FROM $BASE

RUN printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d && chmod +x /usr/sbin/policy-rc.d \
    && apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        -o Dpkg::Options::=--force-unsafe-io condor openssh-server procps tini \
    && rm -rf /var/lib/apt/lists/* /etc/condor/config.d/* \
    && useradd --create-home --uid 1000 --shell /bin/bash alice

COPY etc/ /etc/condor/config.d/
COPY bin/ /usr/local/bin/

# tini reaps the orphans that jobs leave; as zombies they would look like leaked processes.
ENTRYPOINT ["tini", "--", "cluster-start"]
