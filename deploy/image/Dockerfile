# From the top of the checkout: docker build -f deploy/image/Dockerfile -t heliostat .
# The base needs bash, and Python 3.11 or later with venv.
ARG BASE=python:3.11-slim

FROM ${BASE} AS requirements
COPY pyproject.toml /
RUN python3 -c 'import tomllib; \
project = tomllib.load(open("/pyproject.toml", "rb")); \
print(*project["project"]["dependencies"], sep="\n", file=open("/run.txt", "w")); \
print(*project["build-system"]["requires"], sep="\n", file=open("/build.txt", "w"))'

# The libraries are a layer of their own, so a change to Heliostat's source downloads nothing.
FROM ${BASE} AS libraries
# For a private package index.
ARG PIP_INDEX_URL
ARG PIP_CERT
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_QUIET=1
COPY constraints.txt /
COPY --from=requirements /run.txt /build.txt /
RUN python3 -m venv /opt/build \
    && /opt/build/bin/pip install --requirement /build.txt \
    && python3 -m venv --without-pip /opt/heliostat \
    && /opt/build/bin/pip --python /opt/heliostat/bin/python install \
        --constraint /constraints.txt --requirement /run.txt \
    && find /opt/heliostat/lib/*/site-packages/numpy -name tests -prune -exec rm -r {} +

FROM libraries AS build
COPY LICENSE README.md hatch_build.py pyproject.toml /source/
COPY libs /source/libs
COPY services /source/services
RUN cd /source \
    && /opt/build/bin/hatchling build --target wheel \
    && /opt/build/bin/pip --python /opt/heliostat/bin/python install \
        --no-index --no-deps --no-warn-script-location --root /installed dist/*.whl

FROM ${BASE}
COPY --from=libraries /opt/heliostat /opt/heliostat
COPY --from=build /installed/opt/heliostat /opt/heliostat
# /usr/local/bin stays on PATH in a login shell, which some versions of the operator use.
COPY deploy/image/ray /usr/local/bin/ray
RUN chmod 755 /usr/local/bin/ray \
    && ln -s /opt/heliostat/bin/heliostat /usr/local/bin/heliostat \
    && /bin/bash -lc 'heliostat --version'
# The user of Ray's own images, who owns Ray's log folder. Any other works too.
USER 1000:100
ENTRYPOINT ["heliostat"]
CMD ["--help"]
