# Targets: cpu (the default) and gpu serve, and train trains. `make locks` writes locks/.

FROM python:3.14-slim-trixie AS base
ENV PATH=/opt/dien/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
# Only /tmp and the volumes need to be writable.
ENV HOME=/tmp NUMBA_CACHE_DIR=/tmp/numba
RUN python -m venv /opt/dien && install -d -o 10001 -g 10001 /models /logs


FROM base AS wheel
COPY pyproject.toml README.md /source/
COPY core /source/core
COPY tables /source/tables
COPY model /source/model
COPY engine /source/engine
COPY export /source/export
COPY store /source/store
COPY service /source/service
COPY sdk /source/sdk
COPY cli /source/cli
RUN pip wheel --no-deps --wheel-dir /wheel /source


FROM base AS cpu-packages
COPY locks/cpu.txt /locks/
RUN pip install --no-deps --requirement /locks/cpu.txt


FROM cpu-packages AS train-packages
# PyPI's torch depends on gigabytes of CUDA libraries.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY locks/train.txt /locks/
RUN pip install --no-deps --extra-index-url "$TORCH_INDEX" --requirement /locks/train.txt


FROM train-packages AS train
COPY --from=wheel /wheel /wheel
RUN pip install --no-deps /wheel/*.whl && pip check
USER 10001:10001
# Busy-waiting OpenMP threads would exhaust a CPU quota.
ENV OMP_WAIT_POLICY=PASSIVE
ENTRYPOINT ["dien"]
CMD ["train", "--help"]


# CUDA 13 and cuDNN 9 come as wheels. The container toolkit adds the driver.
FROM base AS gpu
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY locks/gpu.txt /locks/
RUN pip install --no-deps --requirement /locks/gpu.txt
COPY --from=wheel /wheel /wheel
RUN pip install --no-deps /wheel/*.whl && pip check
USER 10001:10001
ENV DIEN_MODEL=/models DIEN_HOST=0.0.0.0 DIEN_DEVICE=cuda
EXPOSE 8000
ENTRYPOINT ["dien"]
CMD ["serve"]


FROM cpu-packages AS cpu
COPY --from=wheel /wheel /wheel
RUN pip install --no-deps /wheel/*.whl && pip check
USER 10001:10001
ENV DIEN_MODEL=/models DIEN_HOST=0.0.0.0
EXPOSE 8000
ENTRYPOINT ["dien"]
CMD ["serve"]
