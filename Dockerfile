# The chart's images are `--target gpu`, `cpu` and `router`. `--target as-vllm` replaces vLLM's.
ARG BASE=docker.io/library/python:3.12-slim-bookworm
ARG DEVICE=gpu

FROM ${BASE} AS wheel
RUN apt-get update && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
COPY . /source
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /source

# Apart from the source, so that a change to the code does not install torch again.
FROM ${BASE} AS requirements
COPY pyproject.toml constraints.txt docker/requirements.py /requirements/
WORKDIR /requirements
RUN python requirements.py redis kubernetes otel buckets --without torch > router.txt \
    && python requirements.py redis otel buckets > cpu.txt \
    && python requirements.py redis nixl otel buckets > gpu.txt

FROM ${BASE} AS runtime
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1
COPY --from=requirements /requirements /requirements
RUN install -d -m 1777 /models
# Only /tmp and /models need be writable, and any user id will do.
ENV HF_HUB_CACHE=/models USER=batonkv HOME=/tmp
EXPOSE 8000
ENTRYPOINT ["batonkv"]

FROM runtime AS router
RUN pip install -c /requirements/constraints.txt -r /requirements/router.txt
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-deps /wheel/*.whl
USER 10001:10001

FROM runtime AS cpu
# PyPI's torch brings several GB of CUDA.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install -c /requirements/constraints.txt --no-deps --index-url "${TORCH_INDEX}" torch \
    && pip install -c /requirements/constraints.txt -r /requirements/cpu.txt
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-deps /wheel/*.whl
USER 10001:10001

FROM runtime AS gpu
# Triton compiles its launchers with a C compiler at run time. The rest is for RDMA.
RUN apt-get update && apt-get install --yes --no-install-recommends \
    gcc libc6-dev ibverbs-providers librdmacm1 \
    && rm -rf /var/lib/apt/lists/*
RUN pip install -c /requirements/constraints.txt -r /requirements/gpu.txt
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-deps /wheel/*.whl
# Where GKE mounts the driver. NVIDIA's own runtime needs no help.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001

# As vLLM's manifests expect: its commands, the user root, and Hugging Face's cache in root's home.
FROM ${DEVICE} AS as-vllm
COPY docker/as_vllm /opt/as_vllm
USER root
ENV PATH=/opt/as_vllm/bin:${PATH} PYTHONPATH=/opt/as_vllm HOME=/root HF_HUB_CACHE=
ENTRYPOINT ["vllm", "serve"]

# The last stage is what a build with no --target makes.
FROM gpu
