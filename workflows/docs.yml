# Builds Sphinx documentation as Read the Docs does for a pull request. The Python version, the
# requirements and the configuration come from the project's .readthedocs.yaml, each command is
# timed separately, and the HTML is uploaded.
#
# The runner needs micromamba, which fetches Python from conda-forge, and access to PyPI.
#
#   gridci run workflows/docs.yml
name: Docs
on: [push, pull_request]

defaults:
  run:
    shell: bash
    # The directory that contains .readthedocs.yaml.
    working-directory: workflows/readthedocs/sample

jobs:
  html:
    runs-on: [self-hosted, linux]
    timeout-minutes: 15
    env:
      READTHEDOCS_OUTPUT: ${{ github.workspace }}/_readthedocs
      BUILDER: ${{ github.workspace }}/workflows/readthedocs/builder.py
      PIP_DISABLE_PIP_VERSION_CHECK: "1"
    steps:
      - uses: actions/checkout@v4
      - name: Read .readthedocs.yaml
        id: config
        run: |
          micromamba create --yes --quiet --root-prefix "$RUNNER_TOOL_CACHE/micromamba" \
            --prefix "$RUNNER_TEMP/builder" --override-channels --channel conda-forge python pyyaml
          "$RUNNER_TEMP/builder/bin/python" "$BUILDER" describe >>"$GITHUB_OUTPUT"
      - name: Install Python ${{ steps.config.outputs.python-version }}
        env:
          VERSION: ${{ steps.config.outputs.python-version }}
        run: '"$GITHUB_WORKSPACE/workflows/saxpy/toolchain.sh" "$VERSION"'
      - name: Install the requirements
        run: '"$RUNNER_TEMP/builder/bin/python" "$BUILDER" install'
      - name: Build the HTML
        run: '"$RUNNER_TEMP/builder/bin/python" "$BUILDER" build'
      - uses: actions/upload-artifact@v4
        with:
          name: html
          path: _readthedocs/html
          if-no-files-found: error
