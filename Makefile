# `make demo` and `make test` do all the set-up on a fresh machine.

PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder

.PHONY: demo test test-lowest quick check bench ffmpeg

demo: .venv/installed
	$(BIN)/raydecode demo

test: ffmpeg .venv/installed-dev
	$(PYTEST) $(ARGS)

# The oldest releases that pyproject.toml allows, of the libraries that `datasets` holds back.
test-lowest: ffmpeg .venv/installed-dev
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/lowest \
	  pyarrow==23.0.0 fsspec==2025.10.0 s3fs==2025.10.0
	PYTHONPATH=$(CURDIR)/.venv/lowest $(PYTEST) tests/manifest/test_parquet.py \
	  tests/storage/test_folder.py tests/storage/test_fsspec_compat.py tests/storage/test_reading.py \
	  tests/output/test_append.py -k "not hundred"

quick: ffmpeg .venv/installed-dev
	$(PYTEST) -m "not slow" $(ARGS)

check: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: ffmpeg .venv/installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "raydecode needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	@echo "Installing raydecode in .venv. The first time, torch takes a few minutes."
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/installed-%: pyproject.toml | $(BIN)/pip
	@echo "Installing raydecode[$*] in .venv. The first time, torch takes a few minutes."
	$(BIN)/pip install --quiet --editable '.[$*]'
	@touch $@ .venv/installed

ffmpeg:
	@command -v ffmpeg >/dev/null || { \
	  echo "FFmpeg is missing, so it is being installed with the system's package manager."; \
	  root=$$([ "$$(id -u)" = 0 ] || echo sudo); \
	  if command -v apt-get >/dev/null; then \
	    $$root apt-get update -qq && \
	    $$root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends ffmpeg >/dev/null; \
	  elif command -v brew >/dev/null; then brew install ffmpeg; \
	  elif command -v dnf >/dev/null; then $$root dnf install -y ffmpeg; \
	  elif command -v pacman >/dev/null; then $$root pacman -S --noconfirm ffmpeg; \
	  else echo "No known package manager is here. Install FFmpeg, and run this again."; exit 1; fi; }
