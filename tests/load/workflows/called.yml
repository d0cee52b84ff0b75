on: workflow_call
jobs:
  build:
    runs-on: fake
    strategy:
      matrix:
        compiler: [gcc, clang]
    steps:
      - run: "true"
  test:
    needs: build
    runs-on: fake
    strategy:
      matrix:
        compiler: [gcc, clang]
    steps:
      - run: "true"
