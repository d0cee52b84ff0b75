# For the real runners: exercises checkout, logging, caching, artifacts and a failing job.
on: push
jobs:
  build:
    runs-on: real
    steps:
      - uses: actions/checkout@v4
      - uses: actions/cache@v4
        with:
          path: objects
          key: objects-${{ github.sha }}
          restore-keys: objects-
      - run: |
          mkdir -p objects
          head -c 200000 /dev/urandom > objects/library
          seq 20000
          echo "::warning::one annotation"
          echo "One summary" >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        with:
          name: library
          path: objects
  test:
    needs: build
    runs-on: real
    continue-on-error: ${{ matrix.status != 0 }}
    strategy:
      matrix:
        status: [0, 1]
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: library
      - run: |
          test -s library
          sleep 600 > /dev/null 2>&1 &
          exit ${{ matrix.status }}
