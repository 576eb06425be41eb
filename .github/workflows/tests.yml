name: tests

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "0 5 * * 1" # a new torch or Lightning can break us without a commit here

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  make:
    name: ${{ matrix.targets }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { targets: lint docs test-all, python: "3.11" }
          - { targets: test-oldest, python: "3.10" }
          - { targets: test-newest, python: "3.13" }
          - { targets: test-integrations, python: "3.11" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make ${{ matrix.targets }}
        env:
          PIP_NO_CACHE_DIR: "1" # torch with CUDA would fill the runner's disk twice
          UV_NO_CACHE: "1"
