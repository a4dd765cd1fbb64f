# An image with raydecode and FFmpeg, on which workers start at once and TorchCodec decodes.
# From the repository's root: docker build -f configs/Dockerfile -t raydecode .
FROM rayproject/ray:2.61.0-py311
RUN sudo apt-get update && sudo apt-get install -y --no-install-recommends ffmpeg
WORKDIR /home/ray/app
COPY --chown=ray pyproject.toml README.md ./
COPY --chown=ray raydecode raydecode
COPY --chown=ray jobs jobs
COPY --chown=ray configs configs
RUN pip install --no-cache-dir .
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,video
