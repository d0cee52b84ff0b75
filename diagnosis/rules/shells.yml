# Shells, CI systems, and generic success and retry messages.
#
# `Role` and `RuleDefinition` in src/rules/mod.rs document the roles and the other keys, and build.rs
# defines the order of the files. A pattern is matched against a line without its colour codes,
# prefixes and indentation. It may have the named groups message, file, line, test, ctest_id (CTest's
# test number), target (a GPU target) and entry (matches if a frame is the program's entry point).

- role: warning
  pattern: 'warning|Warning|WARNING|ERROR: |CRITICAL: '

# The header of a Python exception group, which would otherwise match as a traced command.
- role: frame
  pattern: '^\+ Exception Group Traceback'

# Shells
- role: propagated-failure
  ends-suppression: true
  pattern: '^\++ exit [1-9]\d*$'
- role: tool-passed
  pattern: '^\+ exit 0$'
- role: command
  prefix: '+'
  pattern: '^\+{1,2} \S|^\+{3,8} [^ab/]'

# gridci and GitLab print a script before they run it.
- role: ignore
  prefix: '$ '
  pattern: '^\$ '

# GitHub Actions and other CI systems
- role: step
  pattern: '^shell: \S.*\{0\}|^##\[group\]Run (?:[\w.-]+/[\w./-]+@\S+|\./\.github/actions/\S+)$|^Post job cleanup\.$|^Cleaning up orphan processes$'
- role: command
  pattern: '^##\[group\]Run '
- role: exit
  pattern: '^(?:Error: )?Process completed with exit code 137'
  kind: out-of-memory
- role: exit
  pattern: '^(?:Error: )?Process completed with exit code 124'
  kind: timeout
- role: exit
  pattern: '^(?:Error: )?Process completed with exit code 13[24569]'
  kind: crash
- role: exit
  pattern: '^(?:Error: )?Process completed with exit code [1-9]|^ERROR: Job failed: (?:exit|command)|^Exited with code exit status [1-9]|script returned exit code [1-9]|^The command ".*" (?:failed and )?exited with [1-9]'
- role: propagated-failure
  pattern: '^The process .* failed with exit code [1-9]|[Ss]cript exited with code [1-9]|^error Command failed with exit code|The command exited with status [1-9]|^Executing the custom container implementation failed'
- role: error
  kind: timeout
  pattern: 'has exceeded the maximum execution time|^(?:Error: )?The action .*has timed out|^ERROR: Job failed: execution took longer|^Too long with no output|CANCELLED AT .* DUE TO TIME LIMIT|^timeout: sending signal|^Build timed out'
- role: unexplained-failure
  kind: timeout
  pattern: '^(?:Error: )?The operation was canceled\.'
- role: error
  pattern: '^The runner has received a shutdown signal|runner.* lost communication with the server'

- role: retry
  pattern: '^run-last-failure: rerun|^Warning: .*(?:Will retry|Retrying) in \d|^(?:[Rr]etrying|[Rr]e-?running) |^[Aa]ttempt #?\d+(?:/\d+| of \d+)?(?: failed.*[Rr]etr|\.*$|:? (?:starting|running))|failed[,;.:] (?:[Rr]etrying|[Tt]rying again)|will restart worker group'

# NCCL and pip recovered from the errors in their earlier warnings.
- role: recovered
  pattern: 'NCCL INFO comm .* - Destroy COMPLETE|^(?:Downloading|Using cached) \S+\.whl'
  literals: [Destroy COMPLETE, 'Downloading ', 'Using cached']

# Lines that quote errors
- role: ignore
  pattern: 'NCCL INFO |^warnings\.warn\(|^raise [\w.]+\(|^except [\w.(]|^frame #\d+: |^In file included from |: note: |:   required from '
- role: ignore
  pattern: '^(?:CUDA|HIP) kernel errors might be|^For debugging consider passing|^Compile with `TORCH_USE_|^Search for `(?:cuda|hip)Error|^Exception raised from '
