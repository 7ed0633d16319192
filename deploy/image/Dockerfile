# From the top of the checkout: docker build -f deploy/image/Dockerfile -t heliostat .
# The base needs bash, and Python 3.11 or later with venv.
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
# For a private package index.
ARG PIP_INDEX_URL
ARG PIP_CERT
COPY LICENSE README.md constraints.txt pyproject.toml /source/
COPY libs /source/libs
COPY services /source/services
RUN python3 -m venv /opt/heliostat \
    && /opt/heliostat/bin/pip install --quiet --no-cache-dir --disable-pip-version-check \
        --constraint /source/constraints.txt /source \
    && /opt/heliostat/bin/pip uninstall --quiet --yes pip setuptools \
    && find /opt/heliostat/lib/*/site-packages/numpy -name tests -prune -exec rm -r {} +

FROM ${BASE}
COPY --from=build /opt/heliostat /opt/heliostat
# /usr/local/bin stays on PATH in a login shell, which some versions of the operator use.
COPY deploy/image/ray /usr/local/bin/ray
RUN chmod 755 /usr/local/bin/ray \
    && ln -s /opt/heliostat/bin/heliostat /usr/local/bin/heliostat \
    && /bin/bash -lc 'heliostat --version'
# The user of Ray's own images, who owns Ray's log folder. Any other works too.
USER 1000:100
ENTRYPOINT ["heliostat"]
CMD ["--help"]
