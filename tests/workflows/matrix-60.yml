name: Thirty builds, thirty tests
on: push
jobs:
  build:
    runs-on: ${{ matrix.host.instance }}
    strategy:
      fail-fast: false
      matrix:
        host: [{ arch: x86, instance: linux.builder }]
        python-version: &pythons ["3.8", "3.9", "3.10", "3.11", "3.12"]
        cuda-version: &cudas ["11.8.0", "12.1.1", "12.4.1"]
        compiler: &compilers [gcc, clang]
    env: &cell
      CELL: ${{ matrix.python-version }}-${{ matrix.cuda-version }}-${{ matrix.compiler }}
    steps:
      - uses: actions/checkout@v4
      - run: echo "$(cat source.txt) built for $CELL" > kernels.whl
      - uses: actions/upload-artifact@v3
        with:
          name: wheel-${{ env.CELL }}
          path: "*.whl"

  test:
    needs: build
    runs-on: ${{ matrix.host.instance }}
    strategy:
      fail-fast: false
      matrix:
        host: [{ arch: x86, instance: linux.tester }]
        python-version: *pythons
        cuda-version: *cudas
        compiler: *compilers
    env: *cell
    outputs:
      received: ${{ steps.wheel.outputs.content }}
    steps:
      - uses: actions/download-artifact@v3
        with:
          name: wheel-${{ env.CELL }}
      - id: wheel
        run: echo "content=$(cat *.whl)" >> "$GITHUB_OUTPUT"
