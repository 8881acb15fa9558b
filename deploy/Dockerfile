# Any Debian-based image with Python 3.11 or later. torch's wheels bring their own CUDA.
ARG BASE_IMAGE=python:3.11-slim

FROM ${BASE_IMAGE}
# base: the coordinator and plain Python stages, with the audio extra and no torch.
# Or models, diffusion or vllm.
ARG EXTRA=base
# `cpu` takes the build of torch that has no CUDA. vLLM does not run on it.
ARG UV_TORCH_BACKEND
# The user cannot write bytecode here, and would compile every module at every start.
ENV PATH=/opt/stagemesh/bin:$PATH UV_COMPILE_BYTECODE=1
WORKDIR /src

# Triton compiles a launcher for each GPU kernel.
RUN test "$EXTRA" = base || { apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists; }

# The dependencies have a layer of their own, so that a change of code does not fetch them again.
COPY pyproject.toml constraints.txt ./
RUN python3 -m venv /opt/stagemesh \
    && pip install --no-cache-dir --quiet uv \
    && uv pip install --no-cache --python /opt/stagemesh --constraints constraints.txt \
        --requirements pyproject.toml --extra "$(test "$EXTRA" = base && echo audio || echo "$EXTRA")"

# A new volume takes its owner from the folder that it covers.
RUN --mount=target=/src uv pip install --no-cache --python /opt/stagemesh --no-deps . \
    && useradd --uid 10001 --home-dir /cache --no-create-home stagemesh \
    && install -d -o stagemesh -g stagemesh /cache /run/stagemesh/client /run/stagemesh/mesh

USER 10001
ENTRYPOINT ["stagemesh"]
