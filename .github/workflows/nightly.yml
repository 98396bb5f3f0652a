name: Nightly

on:
  schedule:
    - cron: "17 1 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: nightly

jobs:
  nightly:
    name: ${{ matrix.profile }}
    strategy:
      fail-fast: false
      matrix:
        profile: [cpu, gpu, multi-gpu]
    # Label each runner with the profiles that it can run: multi-gpu takes four GPUs.
    runs-on: [self-hosted, "${{ matrix.profile }}"]
    timeout-minutes: 2880
    env:
      PROFILE: ${{ matrix.profile }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make nightly ARGS="--profile $PROFILE --out runs/nightly"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: nightly-${{ matrix.profile }}
          path: |
            runs/nightly/*.html
            runs/nightly/*.json
            runs/nightly/junit.xml
            runs/nightly/**/metrics.jsonl

  oldest:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make oldest

  wine:
    runs-on: ubuntu-latest
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: sudo apt-get update && sudo apt-get install --yes --no-install-recommends wine wine64
      - run: make wine
