# For the fake runners: two matrices, of which the second needs the first.
on: push
jobs:
  build:
    runs-on: fake
    strategy:
      matrix:
        compiler: [gcc, clang]
        shard: ${{ fromJSON(vars.SHARDS) }}
    steps:
      - run: "true"
  test:
    needs: build
    runs-on: fake
    strategy:
      matrix:
        compiler: [gcc, clang]
        shard: ${{ fromJSON(vars.SHARDS) }}
    steps:
      - run: "true"
