# Uploads this checkout and installs it, with its dependencies, on a stock Ray image
# with Python 3.11 or later, such as rayproject/ray:2.61.0-py311.
# Such an image has no FFmpeg libraries, so PyAV decodes; the job says so.
working_dir: .
pip:
  packages:
    - raydecode @ file://${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}
  pip_check: false
config:
  setup_timeout_seconds: 1800
