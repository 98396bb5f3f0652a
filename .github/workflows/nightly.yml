name: Nightly

# The owner chooses the profiles in two repository variables, each a JSON list:
# NIGHTLY_PROFILES, such as ["cpu", "gpu"], and WEEKLY_PROFILES, such as ["weekly", "multi-gpu"].
# Without them no profile is scheduled, so nothing waits for a runner that does not exist.
on:
  schedule:
    - cron: "17 1 * * *"
    - cron: "17 13 * * 6"
  workflow_dispatch:
    inputs:
      profile:
        type: choice
        options: [cpu, weekly, trials, gpu-quick, gpu, multi-gpu]

permissions:
  contents: read

jobs:
  choose:
    runs-on: ubuntu-latest
    outputs:
      profiles: ${{ steps.choose.outputs.profiles }}
    steps:
      - id: choose
        env:
          BY_HAND: ${{ inputs.profile && format('["{0}"]', inputs.profile) }}
          SCHEDULED: ${{ vars[github.event.schedule == '17 13 * * 6' && 'WEEKLY_PROFILES' || 'NIGHTLY_PROFILES'] }}
        run: echo "profiles=$(jq --compact-output . <<< "${BY_HAND:-${SCHEDULED:-[]}}")" >> "$GITHUB_OUTPUT"

  nightly:
    name: ${{ matrix.profile }}
    needs: choose
    if: needs.choose.outputs.profiles != '[]'
    strategy:
      fail-fast: false
      matrix:
        profile: ${{ fromJSON(needs.choose.outputs.profiles) }}
    concurrency: nightly-${{ matrix.profile }}
    # Label each runner with the profiles that it can run: multi-gpu takes four GPUs.
    runs-on: [self-hosted, "${{ matrix.profile }}"]
    timeout-minutes: 1380
    env:
      PROFILE: ${{ matrix.profile }}
      OUT: runs/nightly/${{ matrix.profile }}
    steps:
      - uses: actions/checkout@v7
        with:
          clean: false # which would delete the checkpoints, the history and the environment
      - run: git clean -ffdx --exclude=/runs --exclude=/.venv
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - name: Clear away the last night, if it reached its end
        run: if [ -e "$OUT.ended" ]; then rm -rf "$OUT" "$OUT.ended"; fi
      - run: make nightly ARGS="--profile $PROFILE --out $OUT --history runs/nightly/history.jsonl"
      - name: Note whether this one did
        if: ${{ !cancelled() }}
        run: 'if grep -q ''"trouble": null'' "$OUT/results.json"; then touch "$OUT.ended"; fi'
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: nightly-${{ matrix.profile }}
          path: |
            runs/nightly/history.jsonl
            ${{ env.OUT }}/*.*
            ${{ env.OUT }}/**/metrics.jsonl

  oldest:
    if: github.event.schedule == '17 1 * * *'
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: make oldest

  wine:
    if: github.event.schedule == '17 1 * * *'
    runs-on: ubuntu-latest
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v3
      - run: sudo apt-get update && sudo apt-get install --yes --no-install-recommends wine wine64
      - run: make wine
