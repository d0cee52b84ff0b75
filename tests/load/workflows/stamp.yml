# For a real runner: the step prints the time at which its shell started.
on: push
jobs:
  stamp:
    runs-on: real
    steps:
      - run: echo "time=$EPOCHREALTIME"
