# Builds the wheels and the source archive. A published release also sends them to PyPI, which must
# list this workflow and the environment `pypi` as a trusted publisher.
name: Wheels

on:
  release:
    types: [published]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
        python: [cp310, cp311, cp312]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      # Its settings are in pyproject.toml.
      - run: pipx run 'cibuildwheel>=4.4,<5' --output-dir dist
        env:
          CIBW_BUILD: ${{ matrix.python }}-manylinux_*
      - uses: actions/upload-artifact@v5
        with:
          name: ${{ matrix.python }}-${{ matrix.runner }}
          path: dist

  source:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v5
        with:
          name: source
          path: dist

  publish:
    if: github.event_name == 'release'
    needs: [wheels, source]
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          path: dist
          merge-multiple: true
      - uses: pypa/gh-action-pypi-publish@release/v1
