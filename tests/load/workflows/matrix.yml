# For the fake runners, which execute none of the steps.
name: Wheels
on: push
jobs:
  test:
    runs-on: [self-hosted, fake, gpus=4, "cuda=${{ matrix.cuda }}"]
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        cuda: ["11.8", "12.1", "12.4", "12.6", "12.8"]
        compiler: [gcc, clang]
        shard: [1]
    env:
      CC: ${{ matrix.compiler }}
    steps:
      - uses: actions/checkout@v4
      - name: Build
        run: echo build --cuda ${{ matrix.cuda }}
      - name: Test
        run: echo test --shard ${{ matrix.shard }}
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ strategy.job-index }}
          path: dist
