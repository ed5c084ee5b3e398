# Builds the sdist, then from it one wheel per platform and Python. No wheel is tied to a torch
# release. The results are kept as artifacts of the run; nothing is published.
name: wheels

on:
  workflow_dispatch:
  push:
    tags: ["v*"]
  pull_request:
    paths: [".github/workflows/wheels.yml", "csrc/**", "CMakeLists.txt", "MANIFEST.in", "pyproject.toml", "setup.py"]

permissions:
  contents: read

jobs:
  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist/*.tar.gz

  wheels:
    needs: sdist
    runs-on: ${{ matrix.runner }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - runner: ubuntu-24.04
            environment: FASTMINE_CUDA=1 CUDACXX=/usr/local/cuda-13.0/bin/nvcc
            prepare: >-
              dnf install -y dnf-plugins-core &&
              dnf config-manager --add-repo
              https://developer.download.nvidia.com/compute/cuda/repos/rhel8/x86_64/cuda-rhel8.repo &&
              dnf install -y cuda-nvcc-13-0 cuda-cudart-devel-13-0
          - runner: ubuntu-24.04-arm
            environment: FASTMINE_CUDA=0
          - runner: macos-15
            environment: FASTMINE_CUDA=0 MACOSX_DEPLOYMENT_TARGET=14.0
          - runner: windows-2025
            environment: FASTMINE_CUDA=0
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: sdist
          path: dist
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install "cibuildwheel>=4,<5"
      - run: cibuildwheel --output-dir wheelhouse dist/*.tar.gz
        shell: bash # PowerShell would not expand the pattern
        env:
          CIBW_ARCHS: auto64 # torch has no 32-bit wheels
          CIBW_BUILD: cp311-* cp312-* cp313-*
          CIBW_SKIP: "*-musllinux_*" # torch has no wheels there
          CIBW_ENVIRONMENT: ${{ matrix.environment }}
          CIBW_BEFORE_ALL: ${{ matrix.prepare }}
          CIBW_BEFORE_TEST_LINUX: pip install torch --index-url https://download.pytorch.org/whl/cpu
          # {project} is the unpacked sdist.
          CIBW_TEST_COMMAND: python {project}/examples/plain_loop.py
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.runner }}
          path: wheelhouse/*.whl
