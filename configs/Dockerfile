# An image with raydecode and FFmpeg, on which workers start at once and TorchCodec decodes.
# From the repository's root: docker build -f configs/Dockerfile -t raydecode:0.2.0 .
# For GPU workers, add --build-arg TORCH=cu130.
FROM rayproject/ray:2.61.0-py311
RUN sudo apt-get update && sudo apt-get install -y --no-install-recommends ffmpeg
# PyPI's torch brings gigabytes of CUDA libraries. TorchCodec must come from the same index as torch.
ARG TORCH=cpu
RUN pip install --no-cache-dir torch 'torchcodec>=1.0,<2' --index-url https://download.pytorch.org/whl/${TORCH}
WORKDIR /home/ray/app
COPY --chown=ray pyproject.toml README.md ./
COPY --chown=ray raydecode raydecode
COPY --chown=ray jobs jobs
COPY --chown=ray configs configs
RUN pip install --no-cache-dir .
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,video
