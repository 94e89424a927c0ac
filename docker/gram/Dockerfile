# The base is this project's image of Slurm, whose head becomes a gateway.
ARG BASE=coaster-test-slurm
FROM $BASE

RUN printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d && chmod +x /usr/sbin/policy-rc.d \
    && apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        -o Dpkg::Options::=--force-unsafe-io \
        globus-gatekeeper globus-gram-client-tools globus-gram-job-manager \
        globus-gram-job-manager-slurm globus-proxy-utils openssl \
    && rm -rf /var/lib/apt/lists/*

COPY bin/ /usr/local/bin/

ENTRYPOINT ["tini", "--", "gateway-start"]
