# For a real runner: waits until MARKER_PATH exists, then prints lines with their timestamps.
on: push
jobs:
  lines:
    runs-on: real
    env:
      REMAINING_LINES: ${{ vars.LINES }}
      MARKER_PATH: ${{ vars.MARKER_PATH }}
    steps:
      - run: |
          echo "time=$EPOCHREALTIME"
          until [ -e "$MARKER_PATH" ]; do sleep 0.1; done
          while ((REMAINING_LINES--)); do
            sleep "0.0$((RANDOM % 90 + 10))"
            echo "time=$EPOCHREALTIME"
          done
