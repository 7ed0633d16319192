# Stands in for rayproject/ray. The node mounts the test environment's packages at /opt/ray.
ARG BASE
FROM ${BASE}
COPY ray /usr/local/bin/ray
# Without ~/ray_bootstrap_config.yaml, Ray asks cloud metadata addresses which cloud it is on.
RUN chmod 755 /usr/local/bin/ray \
    && ln -s /usr/bin/python3 /usr/local/bin/python \
    && mkdir -p /usr/local/lib/python3.11/dist-packages \
    && echo /opt/ray > /usr/local/lib/python3.11/dist-packages/ray.pth \
    && useradd --uid 1000 --gid 100 --create-home ray \
    && echo 'provider: {type: local}' > /home/ray/ray_bootstrap_config.yaml
# With the second at 1, Ray finds its own IP by looking up a route to a public resolver.
ENV HOME=/home/ray RAY_USAGE_STATS_ENABLED=0 RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0
USER 1000:100
WORKDIR /home/ray
# The image is also each pod's sandbox, in place of Kubernetes' pause image.
CMD ["sleep", "infinity"]
