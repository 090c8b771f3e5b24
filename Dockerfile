#   docker build --target envserver -t rollcast-envserver .
#   docker build --target cuda -t rollcast .
# Give a container the cluster key with `-v ~/.config/rollcast/key:/key:ro`.

FROM python:3.13-slim AS base
RUN pip install --no-cache-dir uv
ENV UV_SYSTEM_PYTHON=1 UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 ROLLCAST_KEY=/key
COPY . /source
WORKDIR /work

# An env server alone, without torch, MPI or Numba.
FROM base AS envserver
RUN uv pip install --constraint /source/constraints.txt --group /source/pyproject.toml:envserver \
 && uv pip install --no-deps /source
EXPOSE 5555-5587
ENTRYPOINT ["envserver", "--bind", "tcp://*:5555", "--worker-ports", "5556-5587"]

# Everything. On Linux, torch's wheels bring the CUDA libraries, and `--gpus all` the driver.
FROM base AS cuda
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN uv pip install --constraint /source/constraints.txt /source \
 && python -c "import rollcast.accel.cpu.backend, rollcast.accel.cpu.conv"
ENTRYPOINT ["rollcast"]
