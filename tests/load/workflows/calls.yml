# For the fake runners: each cell calls a reusable workflow.
on: push
jobs:
  call:
    strategy:
      matrix:
        shard: ${{ fromJSON(vars.SHARDS) }}
    uses: ./.github/workflows/called.yml
