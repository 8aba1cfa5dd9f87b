# A node for deploy/kuberay.yaml. From the repository's root: docker build -f deploy/Dockerfile -t IMAGE .
# torch's wheels bring CUDA's libraries, and NVIDIA's container runtime brings the driver.
FROM python:3.14-slim
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

# KubeRay starts Ray with bash and probes it with wget. Ray watches its processes with ps.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bash procps wget \
    && rm -rf /var/lib/apt/lists/*

# The dependencies come first, so that a change to the code does not install them again.
WORKDIR /opt/tunesemble
COPY pyproject.toml constraints.txt ./
RUN pip install --no-cache-dir uv==0.14.0 \
    && uv pip install --system --no-cache --compile-bytecode \
        --requirement pyproject.toml --extra s3 --constraint constraints.txt

# For commands that are run in a pod. Each job brings the code of the machine that sent it.
COPY . .
RUN uv pip install --system --no-cache --compile-bytecode --no-deps . \
    && useradd --create-home --uid 1000 ray
USER 1000
WORKDIR /home/ray
