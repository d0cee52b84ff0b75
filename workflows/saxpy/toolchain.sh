#!/usr/bin/env bash
# Installs one cell's toolchain, and exports it to the job's subsequent steps.
#
#   toolchain.sh PYTHON_VERSION [gcc|clang cuda=VERSION|rocm=VERSION]
set -euo pipefail

python=$1 compiler=${2:-} toolkit=${3:-}
prefix=$RUNNER_TEMP/toolchain
target=$(uname -m)-conda-linux-gnu
packages=("python=$python" pip)

# These versions are among those that nvcc 12.9 and 13.0 support.
case $compiler in
  gcc) packages+=(gcc=13 gxx=13) cc=$target-gcc cxx=$target-g++ ;;
  clang) packages+=(gcc=13 gxx=13 clang=18 clangxx=18) cc=clang cxx=clang++ ;;
esac

case $toolkit in
  cuda=*) packages+=("cuda-version=${toolkit#*=}" cuda-nvcc-impl cuda-cudart-dev cuda-cudart-static) ;;
  rocm=*)
    version=${toolkit#*=}
    for directory in /opt/rocm-"$version"*/bin; do
      if [[ -x $directory/hipcc ]]; then
        PATH=$directory:$PATH
        echo "$directory" >>"$GITHUB_PATH"
      fi
    done
    installed_version=$(hipconfig --version 2>/dev/null || echo none)
    if [[ $installed_version != "$version".* ]]; then
      echo "::error::This cell requires ROCm $version, but this runner has $installed_version."
      exit 1
    fi
    ;;
esac

# The packages are kept in the tool cache, so each runner downloads them once.
micromamba create --yes --quiet --root-prefix "$RUNNER_TOOL_CACHE/micromamba" --prefix "$prefix" \
  --override-channels --channel conda-forge "${packages[@]}"

echo "$prefix/bin" >>"$GITHUB_PATH"
if [[ -n $compiler ]]; then
  printf '%s\n' "CC=$prefix/bin/$cc" "CXX=$prefix/bin/$cxx" >>"$GITHUB_ENV"
fi
