ARG BASE=debian:bookworm-slim
FROM $BASE

# Debian's clients are a wrapper that runs the slow `arch` script twice, so keep only its answer.
RUN printf 'gridengine-common shared/%s\n' 'gridengineconfig boolean true' \
        'gridenginecell string default' 'gridenginemaster string head' | debconf-set-selections \
    && printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d && chmod +x /usr/sbin/policy-rc.d \
    && apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        gridengine-client gridengine-exec gridengine-master openssh-server procps python3 tini \
    && rm -rf /var/lib/apt/lists/* \
    && arch=$(/usr/share/gridengine/util/arch) \
    && printf '#!/bin/sh\necho %s\n' "$arch" >/usr/share/gridengine/util/arch \
    && useradd --create-home --uid 1000 --shell /bin/bash alice

COPY bin/ /usr/local/bin/

# tini reaps the orphans that jobs leave; as zombies they would look like leaked processes.
ENTRYPOINT ["tini", "--", "cluster-start"]
