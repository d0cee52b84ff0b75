# For the real runners: the job runs until it is cancelled.
on: push
jobs:
  wait:
    runs-on: real
    steps:
      - run: echo begun | tr a-z A-Z && exec sleep 600
